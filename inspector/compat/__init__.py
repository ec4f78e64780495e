"""The one home of the private names of torch, PyTensor and JAX.

Each is found by probing for it, never by a version number. One that is missing raises
`MissingUpstream`, which turns off only the feature that needs it.
"""
