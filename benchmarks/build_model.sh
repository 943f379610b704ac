#!/usr/bin/env bash
# Trains, evaluates and exports the bundled model on two CPU cores. Run it again to resume.
# Usage: benchmarks/build_model.sh DATA PARENT DIRECTORY
# PARENT is a model that did not train on fold 0 or on ct-cov19; see docs/training-data.md.
set -euo pipefail
data=$(realpath "$1")
parent=$(realpath "$2")
benchmarks=$(realpath "$(dirname "$0")")
cd "$3"
python "$benchmarks/model_cohort.py" "$data" cohort.csv
python "$benchmarks/model_cohort.py" "$data" no-ct-cov19.csv ct-cov19

train_stage() {  # COHORT NAME OPTION...
  OMP_NUM_THREADS=1 emtn train "$1" -o "runs/$2" --recipe bundled --processes 2 --cache cache "${@:3}"
}

# Stage 1 leaves out fold 0 and ct-cov19, which then give the metrics and the calibration.
train_stage no-ct-cov19.csv stage-1 --hold-out 0 --set "start_from=$parent"
emtn export runs/stage-1 -o uncalibrated --name stage-1
emtn evaluate no-ct-cov19.csv -o calibration-no-ct-cov19 --model uncalibrated --include-trained
emtn export runs/stage-1 -o stage-1 --calibration calibration-no-ct-cov19
emtn evaluate cohort.csv -o evaluation --model stage-1 --against "$parent"

# Stage 2 continues on every patient.
train_stage cohort.csv stage-2 --hold-out none --set start_from=uncalibrated \
  --set epochs=6 --set learning_rate=0.0006
emtn evaluate cohort.csv -o calibration --model uncalibrated --include-trained
emtn export runs/stage-2 -o bundled --calibration calibration --name emtn-extended-4
