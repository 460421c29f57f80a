"""Stand-ins for a machine's GPUs."""

import torch

from shardmill import cores


def with_cards(monkeypatch, *faults, counted=None):
    """A machine with a card for each fault, which is None or what torch raises on first using that card."""
    real = torch.ones

    def ones(*shape, device=None, **options):
        if not str(device).startswith("cuda"):
            return real(*shape, device=device, **options)
        if fault := faults[int(device.partition(":")[2])]:
            raise fault
        return real(*shape, **options)

    monkeypatch.setattr(cores, "_has_gpu", lambda: bool(faults))
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(faults) if counted is None else counted)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "Stand-in")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (8, 0))


OLD_CARD = RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for it")
OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update.")
