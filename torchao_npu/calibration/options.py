"""The tuned numbers of calibration, in one place.

They are not public. Benchmarks and tests vary them through `calibrate_streamed(options=...)`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LearningRates:
    channel_scale: float  # of its logarithm
    kronecker: float  # of a factor's relative change
    shift: float  # in typical sizes of the channel; also for the bias, which is its counterpart
    clip_ratio: float
    row_scale: float = 0.0  # of its logarithm


@dataclass(frozen=True)
class CalibrationOptions:
    """Every number that was chosen for accuracy, by stage. The defaults are `calibrate_`'s.

    Example:
        >>> without_correction = CalibrationOptions(correction_shrinkage=0.0)
    """

    # Roles of the data.
    piece_tokens: int = 512  # batches are cut into pieces of about this size
    held_out_every: int = 6  # one piece in this many is held out
    own_sample_share: float = 0.5  # the tokens that a model writes for each one that it is given
    fewest_tokens_to_mix: int = 4096  # a smaller run is a trial, in which sampling would dominate
    transform_pieces: int = 16  # the most pieces to which a transform is fitted

    # Whether float blocks may multiply in bfloat16. A run with no 4-bit weight turns it off.
    rough_float_blocks: bool = True

    # Statistics. A few "massive" tokens, such as the first, are a thousand times the others' size.
    max_token_energy: float = 4.0  # no token counts for more than this many typical ones
    massive_token_weight: float = 0.25  # a token that must shrink below this factor is massive

    # The input rule.
    fit_transform: bool = True  # if false, dynamic schemes keep the transform of `quantize_`
    # SmoothQuant's migration strength. Where neither of the two below applies, the best is picked.
    smoothing_alphas: tuple[float, ...] = (0.5, 0.7, 0.9)
    alpha_with_rotation: float = 0.5
    alpha_with_wider_tokens: float = 0.35  # beside 8-bit tokens, the 4-bit weights need the help
    smoothing_floor: float = 1e-4  # keeps a faint channel's scale within 10x of its weights' wish
    kronecker_shrinkage: float = 0.05  # pulls the Kronecker factors towards plain rotations
    kronecker_rounds: int = 2
    shift_energy_share: float = 0.98  # of the mean's energy that a shift removes from unseen text
    static_margin: float = 1.15  # room for tokens larger than any that calibration saw
    gptq_noise_share: float = 0.4  # the share of the weights' rounding noise that GPTQ leaves
    probe_noise: float = 0.1  # over a layer's median output, to see its effect on the block
    # An input that cannot be rotated online keeps 4 bits if its squared error grows by less.
    tolerated_error_growth: float = 1.5

    # Error correction.
    correction_ridge: float = 0.7  # keeps the step to strong directions, which other text shares
    # Held-out tokens come from the same kind of text, so they overstate what carries over to other
    # text. Only this share of the step that helps on them is taken.
    correction_shrinkage: float = 0.6
    max_massive_energy: float = 10.0  # times all other tokens' energy; more would outrun float32

    # GPTQ.
    gptq_damping: float = 0.03
    ample_tokens_per_input: float = 4  # with fewer, the damping grows in proportion
    # Feedback widens the values that are rounded, so the best scale is not plain rounding's.
    gptq_scale_multipliers: tuple[float, ...] = (0.94, 1.0, 1.06, 1.13)

    # Feedback from row to row, with `effort="best"`.
    row_turns: int = 8  # each turn costs a sweep over the columns
    row_damping: float = 0.1  # of each output's own weight in the loss
    row_mean_damping: float = 0.05  # of the mean weight, so that no faint row is moved far
    most_coupled_rows: int = 8192  # of a group; its Hessian is the square of that

    # The output head.
    head_alpha: float = 0.2  # more would spoil the faint channels of a tied embedding
    head_steps: int = 300
    head_lr: float = 0.05
    head_input_share: float = 0.2
    # Feedback lowers the logits' error by raising the rows' own, which a tied embedding reads.
    tied_head_damping: float = 0.1

    # `effort="best"`.
    input_epochs: float = 1.6
    input_rates: LearningRates = LearningRates(
        channel_scale=3e-2, kronecker=1e-2, shift=3e-2, clip_ratio=1e-2
    )
    # New tokens for each one of calibration. A gradient is mostly noise, which more data averages.
    distillation_token_share: float = 3.0
    # Three times these rates gain less, since the codes cannot follow.
    distillation_rates: LearningRates = LearningRates(
        channel_scale=5e-4, kronecker=5e-5, shift=2e-3, clip_ratio=1e-3, row_scale=5e-4
    )
    least_typical_loss: float = 0.1  # as a share of the mean
    min_steps: int = 24
    warmup_steps: int = 5
    # A smaller gain is chance, and new rounding undoes the exact fit of massive tokens.
    min_gain: float = 0.01
    min_clip_ratio: float = 0.3
    sensitivity_pieces: int = 8  # from which the gradients of the model's output are taken
    sensitivity_damping: float = 0.05

    # `average_bits`.
    allocation_pieces: int = 5
    # An error is followed through this many blocks. From there the residual stream is taken to
    # carry it unchanged, which keeps the time linear in the model's depth.
    allocation_horizon: int = 8


DEFAULT_OPTIONS = CalibrationOptions()
