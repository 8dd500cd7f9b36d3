"""Pytest fixtures for apps that use discovery."""
