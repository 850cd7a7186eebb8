package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/exporters/otlp/otlplog/otlploggrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlplog/otlploghttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetricgrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdklog "go.opentelemetry.io/otel/sdk/log"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// None of the exporters connects before it has something to send.

func (d *destination) spanExporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	if d.protocol == overGRPC {
		return otlptracegrpc.New(ctx, otlptracegrpc.WithEndpoint(d.url.Host), otlptracegrpc.WithTLSCredentials(d.credentials()),
			otlptracegrpc.WithHeaders(d.headers), otlptracegrpc.WithTimeout(d.timeout), otlptracegrpc.WithCompressor(compression(d, "gzip", "none")))
	}
	return otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(d.url.String()), otlptracehttp.WithTLSClientConfig(d.tls),
		otlptracehttp.WithHeaders(d.headers), otlptracehttp.WithTimeout(d.timeout),
		otlptracehttp.WithCompression(compression(d, otlptracehttp.GzipCompression, otlptracehttp.NoCompression)))
}

func (d *destination) metricExporter(ctx context.Context) (sdkmetric.Exporter, error) {
	if d.protocol == overGRPC {
		return otlpmetricgrpc.New(ctx, otlpmetricgrpc.WithEndpoint(d.url.Host), otlpmetricgrpc.WithTLSCredentials(d.credentials()),
			otlpmetricgrpc.WithHeaders(d.headers), otlpmetricgrpc.WithTimeout(d.timeout), otlpmetricgrpc.WithCompressor(compression(d, "gzip", "none")))
	}
	return otlpmetrichttp.New(ctx, otlpmetrichttp.WithEndpointURL(d.url.String()), otlpmetrichttp.WithTLSClientConfig(d.tls),
		otlpmetrichttp.WithHeaders(d.headers), otlpmetrichttp.WithTimeout(d.timeout),
		otlpmetrichttp.WithCompression(compression(d, otlpmetrichttp.GzipCompression, otlpmetrichttp.NoCompression)))
}

func (d *destination) logExporter(ctx context.Context) (sdklog.Exporter, error) {
	if d.protocol == overGRPC {
		return otlploggrpc.New(ctx, otlploggrpc.WithEndpoint(d.url.Host), otlploggrpc.WithTLSCredentials(d.credentials()),
			otlploggrpc.WithHeaders(d.headers), otlploggrpc.WithTimeout(d.timeout), otlploggrpc.WithCompressor(compression(d, "gzip", "none")))
	}
	return otlploghttp.New(ctx, otlploghttp.WithEndpointURL(d.url.String()), otlploghttp.WithTLSClientConfig(d.tls),
		otlploghttp.WithHeaders(d.headers), otlploghttp.WithTimeout(d.timeout),
		otlploghttp.WithCompression(compression(d, otlploghttp.GzipCompression, otlploghttp.NoCompression)))
}

func (d *destination) credentials() credentials.TransportCredentials {
	if d.tls == nil {
		return insecure.NewCredentials()
	}
	return credentials.NewTLS(d.tls)
}

// compression picks the destination's choice in an exporter's own type.
func compression[T any](d *destination, gzip, none T) T {
	if d.gzip {
		return gzip
	}
	return none
}
