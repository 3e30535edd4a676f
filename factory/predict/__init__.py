"""Responses to new stimuli, from a workspace or an exported member. Start at `predictor.py`."""

# The best of Whisper's models that transcribes on a CPU in about the time that the speech lasts.
WHISPER = "openai/whisper-small"
