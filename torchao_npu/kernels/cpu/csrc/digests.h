// Digests by which Python notices that a model has changed under a bound layer or decoder. The weights push
// all else out of the processor's caches, and Python would wait for each of these objects in turn.
#pragma once

#include <Python.h>

#include <cstdint>
#include <initializer_list>

namespace {

constexpr Py_ssize_t kLookAhead = 8;

// A change in any one word changes the result.
uint64_t mixed(uint64_t digest, uint64_t word) { return ((digest << 5 | digest >> 59) ^ word) * 0x9E3779B97F4A7C15; }

// Takes two lists of dicts. Of the first it digests the lengths, and of the second which objects they hold.
PyObject* digest_dicts(PyObject*, PyObject* arguments) {
  PyObject *counted, *tables;
  if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &counted, &PyList_Type, &tables)) return nullptr;
  uint64_t digest = 0;
  for (PyObject* list : {counted, tables}) {
    const Py_ssize_t count = PyList_Size(list);
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (i + kLookAhead < count) __builtin_prefetch(PyList_GetItem(list, i + kLookAhead));
      PyObject *dict = PyList_GetItem(list, i), *value;
      if (!PyDict_Check(dict)) return PyErr_Format(PyExc_TypeError, "expected dicts");
      digest = mixed(digest, PyDict_Size(dict));
      for (Py_ssize_t place = 0; list == tables && PyDict_Next(dict, &place, nullptr, &value);) {
        digest = mixed(digest, reinterpret_cast<uintptr_t>(value));
      }
    }
  }
  return PyLong_FromUnsignedLongLong(digest);
}

// Takes the bytes of some spans, which lie in objects that the caller keeps alive.
PyObject* digest_memory(PyObject*, PyObject* bytes) {
  struct Span {
    const uint64_t* words;
    uint64_t count;
  };
  char* contents;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(bytes, &contents, &size) < 0) return nullptr;
  const Span* spans = reinterpret_cast<const Span*>(contents);
  const Py_ssize_t count = size / sizeof(Span);
  uint64_t digest = 0;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const Span& coming = spans[i + kLookAhead < count ? i + kLookAhead : i];
    for (uint64_t word = 0; word < coming.count; word += 6) __builtin_prefetch(coming.words + word);
    for (uint64_t word = 0; word < spans[i].count; ++word) digest = mixed(digest, spans[i].words[word]);
  }
  return PyLong_FromUnsignedLongLong(digest);
}

}  // namespace
