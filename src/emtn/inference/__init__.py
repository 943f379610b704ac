"""From a scan to a `Prediction`: model bundle, back end, predictor and saliency."""
