package telemetry

import (
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/resource"
)

const serviceName = "service.name"

// describe returns the resource, and those of its attributes that the user tried to change.
func describe(opts Options, users map[string]string) (*resource.Resource, []attribute.KeyValue) {
	// Of two attributes with one key, the later counts.
	attrs := []attribute.KeyValue{
		attribute.String(serviceName, scope),
		attribute.String("service.version", opts.Version),
		attribute.String("service.instance.id", opts.Node),
	}
	for key, value := range users {
		attrs = append(attrs, attribute.String(key, value))
	}
	var overruled []attribute.KeyValue
	for _, ours := range []attribute.KeyValue{
		attribute.String("k8s.node.name", opts.Node),
		attribute.String("vkubelet.provider", opts.Provider),
		attribute.String("os.type", opts.OS),
	} {
		attrs = append(attrs, ours)
		if theirs, set := users[string(ours.Key)]; set && theirs != ours.Value.AsString() {
			overruled = append(overruled, ours)
		}
	}
	return resource.NewSchemaless(attrs...), overruled
}
