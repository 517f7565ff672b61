"""The importer of OTLP files, whose readers the HTTP receiver uses too.

otlp_file.py is the entry. json_reader.py and protobuf_reader.py give batches of spans, and
batches.py packs those into messages.
"""
