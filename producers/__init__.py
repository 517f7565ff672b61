"""Everything that makes spans.

api/, backends/, frameworks/, launch/ and captures/agent/ run inside the recorded program, so they
import no heavy library. importers/, receiver/ and captures/topology/ run in gputrail's commands.
"""
