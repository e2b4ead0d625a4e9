"""Ops that make tensors or move their elements to places known at compile time."""

from __future__ import annotations

from xpujax.lowering import build
from xpujax.lowering.expand.registry import Operation, native, rule
from xpujax.lowering.graph import Value


@native("constant")
def _constant(op: Operation) -> Value:
    return build.constant(op["value"])


@native("iota")
def _iota(op: Operation) -> Value:
    return build.iota(op.shape, op["iota_dimension"], op.dtype)


@native("broadcast_in_dim")
def _broadcast_in_dim(op: Operation) -> Value:
    return build.broadcast(op.inputs[0], op.shape, op["broadcast_dimensions"])


@native("reshape")
def _reshape(op: Operation) -> Value:
    return build.reshape(op.inputs[0], op.shape)


@native("transpose")
def _transpose(op: Operation) -> Value:
    return build.transpose(op.inputs[0], op["permutation"])


@native("reverse")
def _reverse(op: Operation) -> Value:
    return build.reverse(op.inputs[0], op["dimensions"])


@native("slice")
def _slice(op: Operation) -> Value:
    return build.strided(op.inputs[0], op["start_indices"], op.shape, op["strides"])


@rule("pad")
def _pad(op: Operation) -> Value:
    x, filler = op.inputs
    return build.pad(x, filler, op["edge_padding_low"], op["edge_padding_high"], op["interior_padding"])


@rule("concatenate")
def _concatenate(op: Operation) -> Value:
    return build.concatenate(op.inputs, op["dimension"])
