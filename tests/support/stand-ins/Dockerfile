# Stand-ins for the official images, for machines that reach no registry. DEBIAN is an image from debootstrap.
ARG DEBIAN

FROM ${DEBIAN} AS base
RUN echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/no-fsync \
    && echo 'Acquire::Languages "none";' >/etc/apt/apt.conf.d/no-languages \
    && apt-get clean

# As python:3.11-slim: `python` and `pip` on PATH, the public certificate authorities, and no compiler.
FROM base AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python-is-python3 python3-pip \
    && rm -rf /var/lib/apt/lists/*
ENV LANG=C.UTF-8
CMD ["python"]

# As redis:8: the container starts as root, and the server runs as the user 999 in /data.
FROM base AS redis
RUN groupadd --system --gid 999 redis \
    && useradd --system --gid redis --uid 999 redis \
    && apt-get update \
    && apt-get install --yes --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner redis --group redis /data
COPY redis-entrypoint /usr/local/bin/
VOLUME /data
WORKDIR /data
EXPOSE 6379
ENTRYPOINT ["redis-entrypoint"]
CMD ["redis-server"]
