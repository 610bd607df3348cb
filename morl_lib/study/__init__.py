"""The paper's study: profiles, corpora, evaluation, tables and figures. The notebooks use it."""
