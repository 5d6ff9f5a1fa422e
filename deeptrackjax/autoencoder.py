"""DLT's stacked denoising autoencoder (Wang and Yeung, NIPS 2013, section 3.1.2), as pure functions.

`init` returns a list of layers, a pytree that the other functions, `jax.grad` and Optax all take.
"""

from deeptrackjax.pretraining.stacked_autoencoder import (
    Layer,
    corrupt,
    decode,
    denoising_loss,
    encode,
    init,
    load_encoder,
    save_encoder,
)

__all__ = ["init", "corrupt", "encode", "decode", "denoising_loss", "save_encoder", "load_encoder", "Layer"]
