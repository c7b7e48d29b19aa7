# For `mvba probe`: the fixed measurements of docs/scorecard.md. It also writes scorecard.json.
scorecard: 1
tasks: [bits]
stimuli: [cored, tethered]
