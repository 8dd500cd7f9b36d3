FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE /src/
COPY discovery /src/discovery
COPY backends /src/backends
COPY integrations /src/integrations
RUN pip install --no-cache-dir "/src[flask,fastapi,httpx]" gunicorn uvicorn \
    && useradd --create-home app && install -d -o app /data
COPY examples/shop /shop
WORKDIR /shop
USER app
