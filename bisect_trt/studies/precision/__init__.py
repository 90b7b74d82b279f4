"""Which nodes must stay in higher precision for a model to meet an accuracy budget?"""
