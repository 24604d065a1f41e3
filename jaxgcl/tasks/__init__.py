"""What users do with embeddings, by id."""

lazy from .clustering import Clusters, cluster
lazy from .prediction.predictor import Predictor
lazy from .prediction.temporal import TemporalPredictor
lazy from .recommendation.recommender import Recommender
lazy from .similarity import similar

__all__ = ["Clusters", "Predictor", "Recommender", "TemporalPredictor", "cluster", "similar"]
