apiVersion: v2
name: widgets
description: What a vendor's chart usually holds, for test_chart.py.
version: 1.0.0
