"""The parts of `jaxsim.pretrained`."""
