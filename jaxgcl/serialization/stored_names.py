"""The names of records in model files, which never change, and the Python names that they map to.

To rename or move a record, change its path here. To rename a field, list it in `FIELD_NAMES`.
"""

CLASS_PATHS = {
    "Basis": "preprocess.pca.Basis",
    "Blend": "methods.hop.block_weights.BlockWeights",
    "Catalog": "preprocess.interaction_graph.InteractionGraph",
    "Centring": "preprocess.scaling.Centring",
    "Clusters": "tasks.clustering.Clusters",
    "Column": "tables.columns.Column",
    "Columns": "tables.columns.Columns",
    "Content": "preprocess.interaction_graph.FeatureEncoder",
    "Degrees": "preprocess.structural_encoding.Degrees",
    "EdgeLayout": "tables.schema.EdgeLayout",
    "Features": "preprocess.features.Features",
    "Forest": "tasks.prediction.forest.Forest",
    "HistoryEncoder": "tasks.prediction.history.HistoryEncoder",
    "Known": "tasks.prediction.predictor.TrainingLabels",
    "LabelLayout": "tables.schema.LabelLayout",
    "Link": "tasks.prediction.history.Link",
    "Mix": "methods.hop.block_weights.NodeTypeWeights",
    "NodeLayout": "tables.schema.NodeLayout",
    "PlainEdges": "preprocess.relations.PlainEdges",
    "Positions": "preprocess.positional_encoding.Positions",
    "Predictor": "tasks.prediction.predictor.Predictor",
    "RelationMeans": "preprocess.structural_encoding.RelationMeans",
    "Relations": "preprocess.relations.Relations",
    "Ridge": "tasks.prediction.ridge.Ridge",
    "Roles": "preprocess.structural_encoding.Roles",
    "Scaler": "preprocess.scaling.Scaler",
    "Schema": "tables.schema.Schema",
    "Stack": "tasks.prediction.stacking.StackingEnsemble",
    "Structure": "methods.hop.structure.StructureBlocks",
    "Target": "tasks.prediction.targets.Target",
    "TemporalPredictor": "tasks.prediction.temporal.TemporalPredictor",
    "TypedFeatures": "preprocess.features.TypedFeatures",
    "ValueColumns": "tasks.prediction.history.ValueColumns",
    "Views": "tasks.prediction.features.FeatureExtractor",
}

# For a stored class, the Python name of each stored field whose name differs.
FIELD_NAMES = {
    "Blend": {"mixes": "type_weights", "smoothed": "smoothed_basis"},
    "Catalog": {
        "names": "type_names",
        "kinds": "node_types",
        "typical": "median_weight",
        "contents": "encoders",
    },
    "Content": {"rarity": "idf"},
    "Known": {"marks": "reference_components"},
    "Mix": {
        "alike": "homophily_weight",
        "reach": "multi_hop_weight",
        "boost": "smoothed_scale",
        "structure": "structure_scale",
    },
    "Ridge": {"sharpness": "gamma"},
    "Stack": {"members": "model_names"},
    "Structure": {"roles": "degrees", "means": "relation_means", "lengths": "block_scales"},
    "Target": {"centre": "mean", "spread": "scale"},
    "Views": {"edges": "edge_scaler", "centre": "mean"},
}
