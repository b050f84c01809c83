name: <<NAME>>
runtime: python
# Where the team's state lives: s3://, gs://, postgres:// or file://. Without it, on this machine alone.
<<BACKEND>>
