"""What `st.distill` and `sparsetensor distill` win back, and what they cost."""
