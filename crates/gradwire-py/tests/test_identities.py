"""Python gives a freed tensor's id to a new one, which must inherit nothing."""

import gc

import torch
from gradwire.torch._channel.choices import Choices
from gradwire.torch._training import told
from torch import nn


def parameters(count):
    return [nn.Parameter(torch.zeros(2, 2)) for _ in range(count)]


def test_a_tensor_is_no_table_because_it_has_the_id_of_one():
    tables = [nn.Embedding(2, 2) for _ in range(200)]
    assert all(told.is_table(each.weight) for each in tables)
    ids = {id(each.weight) for each in tables}
    for each in tables[:100]:
        del each.weight
    del tables[100:]
    gc.collect()
    new = parameters(50_000)
    assert ids & {*map(id, new)}
    assert not any(map(told.is_table, new))


def test_a_new_models_gradients_do_not_take_the_residuals_of_one_that_is_gone():
    choices = Choices(None, None, is_codec_named=False)
    labels = {choices.label_of_list("list", parameters(1)) for _ in range(200)}
    assert len(labels) == 200
