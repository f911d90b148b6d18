# ZeRO-3 as an expert would run it.
name: zero3_tuned
liger: true
