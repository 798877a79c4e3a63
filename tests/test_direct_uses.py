"""Models that compute with a layer's weight themselves run after quantizing, however they do it."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import TEXT, relative_error, tiny_tokenizer, token_ids
from torch import nn
from torchao.quantization import quantize_

import torchao_npu as tn
from torchao_npu.cli import main

ROTATED, PLAIN = tn.NPUW8A8Config(rotation="kronecker"), tn.NPUW8A8Config()
pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore:.*stays in float"),
]


def floats(model):
    return {x.name: x.reason.rpartition(": ")[2] for x in tn.summary(model) if x.scheme == "float"}


def floats_of_working(exact, config=ROTATED):
    x, model = torch.randn(5, 64), copy.deepcopy(exact.eval())
    quantize_(model, config, filter_fn=tn.skip_head)
    assert relative_error(model(x), exact(x)) < 0.03
    return floats(model)


class Base(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)
        self.many = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)])
        vars(self).update(options)


class Variable(Base):
    def forward(self, x):
        first = self.a.weight.t()
        layer = self.b
        fine = self.many[0].weight
        return x @ first.reshape(64, 64) + layer.weight[0] + F.linear(x, fine)


class Loop(Base):
    def forward(self, x):
        for layer in self.many:
            x = x * layer.weight.sum(0)
        return x


class Indexed(Base):
    def forward(self, x):
        return x + sum(self.many[i].weight[i] for i in range(2))


class Inherited(Loop):
    def forward(self, x):
        return super().forward(self.a(x))


class Handing(Base):
    def forward(self, x):
        return self.look_up(x, self.a) + self.look_up(self.b(x), table=self.many[1])

    def look_up(self, x, table):
        return x + table.weight.t()[3]


class Property(Base):
    @property
    def table(self):
        """Its source
has a line at the margin."""  # fmt: skip
        return self.a.weight.flip(0)

    def forward(self, x):
        return x @ self.table

    def gate(self, x):
        return x * self.b.weight.sigmoid()[0]


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = Property()

    def forward(self, x):
        return self.child.gate(self.child(x))


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        (Variable, {"a": "reshape", "b": "indexing"}),
        (Loop, {"many.0": "sum", "many.1": "sum"}),
        (Indexed, {"many.0": "indexing", "many.1": "indexing"}),
        (Inherited, {"many.0": "sum", "many.1": "sum"}),
        (Handing, {"a": "indexing", "many.1": "indexing"}),
        (Property, {"a": "flip"}),
        (Parent, {"child.a": "flip", "child.b": "sigmoid"}),
    ],
)
def test_a_use_is_found_however_the_code_reaches_it(kind, wanted):
    assert floats_of_working(kind()) == wanted


class Branching(Base):
    def forward(self, x):
        if self.parts is not None and self.parts > 1:
            x = x + self.a.weight.mean(0)
        if self.training:
            x = x + self.b.weight.norm()
        y = x + self.many[0].weight[0] if self.warm else x
        self.warm = True
        return y


@pytest.mark.parametrize(("parts", "wanted"), [(None, set()), (1, set()), (2, {"a"})])
def test_only_branches_that_inference_can_take_count(parts, wanted):
    assert set(floats_of_working(Branching(parts=parts, warm=False))) == {"many.0", *wanted}


class Cutting(Base):
    def forward(self, x):
        left, _ = self.b.weight.split(32, dim=1)
        y = F.linear(x[:, :32], self.a.weight[..., :32]) + F.linear(x[:, :32], left)
        return y[:, :32] + F.linear(x, self.many[0].weight[:32]) + x @ self.many[1].weight.T[:, :32]


def test_cutting_the_inputs_needs_floats_only_under_a_rotation():
    assert floats_of_working(Cutting()) == dict.fromkeys("ab", "cutting its inputs")
    assert floats_of_working(Cutting(), PLAIN) == {}


class Typed(Base):
    def forward(self, x):
        return self._scaled(F.linear(x.to(self.b.weight.dtype), self.b.weight)) * self._size()

    def _scaled(self, x):
        return x + (2 * self.a.weight)[0] + self.b.weight.size(0) ** 0.1

    def _size(self):
        return self.last.weight.abs().mean()


def test_a_class_that_was_typed_at_a_prompt():
    exec(inspect.getsource(Typed), names := {"Base": Base, "F": F})
    model = names["Typed"]()
    model.last = nn.Linear(64, 64)
    assert floats_of_working(model) == {"a": "code without source", "last": "abs"}


def bloom(slow):
    sizes = {"vocab_size": 320, "hidden_size": 64, "n_layer": 1, "n_head": 2}
    config = transformers.BloomConfig(**sizes, pretraining_tp=2, slow_but_exact=slow)
    return transformers.BloomForCausalLM(config).eval()


def by_quantize(folder):
    quantize_(model := transformers.BloomForCausalLM.from_pretrained(folder), ROTATED, tn.skip_head)
    return model


def by_calibrate(folder):
    model = transformers.BloomForCausalLM.from_pretrained(folder)
    tn.calibrate_(model, ROTATED, [token_ids(24, 32)])
    return model


def on_load(folder):
    options = tn.quantization_config(folder, ROTATED)
    return transformers.BloomForCausalLM.from_pretrained(folder, quantization_config=options)


def by_command(folder, *options):
    assert main(["quantize", str(folder), str(folder / "out"), "--scheme", "w4a8", *options]) == 0
    return transformers.BloomForCausalLM.from_pretrained(folder / "out")


def by_calibrating_command(folder):
    (folder / "text.txt").write_text(TEXT * 2)
    return by_command(folder, "--calibration", str(folder / "text.txt"))


@pytest.mark.parametrize(
    "route", [by_quantize, by_calibrate, on_load, by_command, by_calibrating_command]
)
@pytest.mark.parametrize("slow", [False, True])
def test_bloom_with_sliced_products(tmp_path, route, slow):
    (exact := bloom(slow)).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model = route(tmp_path)
    left = {name.rpartition(".")[2] for name in floats(model)}
    assert left == {"lm_head", *["dense", "dense_4h_to_h"] * slow}
    assert relative_error(model(token_ids()).logits, exact(token_ids()).logits) < 0.05
