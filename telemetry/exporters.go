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

// The exporters read their headers, time-out and compression from the environment.
// None connects before it has something to send.

func (d *destination) spanExporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	if d.protocol == overGRPC {
		return otlptracegrpc.New(ctx, otlptracegrpc.WithEndpoint(d.url.Host), otlptracegrpc.WithTLSCredentials(d.credentials()))
	}
	return otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(d.url.String()), otlptracehttp.WithTLSClientConfig(d.tls))
}

func (d *destination) metricExporter(ctx context.Context) (sdkmetric.Exporter, error) {
	if d.protocol == overGRPC {
		return otlpmetricgrpc.New(ctx, otlpmetricgrpc.WithEndpoint(d.url.Host), otlpmetricgrpc.WithTLSCredentials(d.credentials()))
	}
	return otlpmetrichttp.New(ctx, otlpmetrichttp.WithEndpointURL(d.url.String()), otlpmetrichttp.WithTLSClientConfig(d.tls))
}

func (d *destination) logExporter(ctx context.Context) (sdklog.Exporter, error) {
	if d.protocol == overGRPC {
		return otlploggrpc.New(ctx, otlploggrpc.WithEndpoint(d.url.Host), otlploggrpc.WithTLSCredentials(d.credentials()))
	}
	return otlploghttp.New(ctx, otlploghttp.WithEndpointURL(d.url.String()), otlploghttp.WithTLSClientConfig(d.tls))
}

func (d *destination) credentials() credentials.TransportCredentials {
	if d.tls == nil {
		return insecure.NewCredentials()
	}
	return credentials.NewTLS(d.tls)
}
