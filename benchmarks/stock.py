"""The peer: stock transformers and PEFT, one adapter at a time."""

import torch
from peft import LoraConfig, get_peft_model
from torch import nn


class StockLora(nn.Module):
    """PEFT inside a decoder, on the same projections as our `lora` and with the same weights."""

    def __init__(self, decoder, lora, checkpointing, float32_adapters=False):
        """Adapters in the decoder's own type are PEFT's fastest, and in float32 its most exact."""
        super().__init__()
        paths = {module: path for path, module in decoder.named_modules()}
        sites = {f"{site.layer}.{site.name}": paths[site.module] for site in lora.sites}
        rank = len(lora.factors)
        config = LoraConfig(r=rank, lora_alpha=lora.scale * rank, target_modules=[*sites.values()])
        decoder.norm = nn.Identity()  # The tap comes before the final norm.
        if checkpointing:
            decoder.activation_checkpointing_enable({"use_reentrant": False})
        self._peft = [
            get_peft_model(decoder, config, autocast_adapter_dtype=float32_adapters).train()
        ]  # in a list, to hide its parameters
        # Both libraries ask for the embeddings' gradient, which this checkpointing does not need.
        decoder.get_input_embeddings()._forward_hooks.clear()
        self._named = {
            f"{name}.{factor}": getattr(decoder.get_submodule(path), factor)["default"].weight
            for name, path in sites.items()
            for factor in ("lora_A", "lora_B")
        }
        self.trained = nn.ParameterList(self._named.values())
        with torch.no_grad():
            for name, weight in lora.weights().items():
                self._named[name].copy_(weight)

    def weights(self):
        return {name: weight.detach() for name, weight in self._named.items()}

    def gradients(self):
        return {name: weight.grad for name, weight in self._named.items()}

    def forward(self, ids):
        return self._peft[0](input_ids=ids, use_cache=False).last_hidden_state

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Leave the decoder as it was, but for its final norm."""
        self._peft[0].unload().eval().activation_checkpointing_disable()
