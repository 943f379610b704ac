"""Post-processing of the mask logits: named steps that model.json lists with parameters."""
