"""Attention for packed rows, in the form in which transformers' layers call it.

transformers' own ``sdpa`` and ``eager`` attention score every pair of tokens in a packed row, and
then mask most of the pairs. Lockstep's attention scores only the pairs within a sample.

A call's layout travels in its ``attention_mask`` (see ``masks``), so nothing is kept on the model.
Each layer then calls ``layer.attend``. That function takes the first fast kernel that suits the
call and has passed a test (see ``kernels``). If there is none, it runs the model's own attention on
one sample at a time (see ``by_sample``).
"""
