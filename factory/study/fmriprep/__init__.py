"""fMRIPrep output and an atlas to parcel time series and a study.yaml. Start at `convert.py`."""
