"""Training: data, transforms, losses, distillation, the loop and export."""
