"""Which added loss helps a small language model most, against strong baselines. It needs the extra `notebooks`."""
