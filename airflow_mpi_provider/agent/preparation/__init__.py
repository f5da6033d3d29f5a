"""What makes a pod's requirements and code ready for the program. ``scripts/prepare.py`` runs these modules.

They run in the program's own Python, which may be as old as 3.6, and import nothing else of the agent.
"""
