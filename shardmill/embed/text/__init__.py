"""From words to vectors, by the text tower of a CLIP or a SigLIP."""
