package server

import (
	"context"
	"errors"
	"sync/atomic"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

// result is how a connection or a link began.
type result string

const (
	resultOK       result = "ok"
	resultLimit    result = "limit"
	resultUnlinked result = "unlinked"
	resultRefused  result = "refused"
	resultFailed   result = "failed"
)

// resultOf a connection is resultFailed both for a target that is down and for one that is forbidden.
func resultOf(err error) result {
	switch {
	case err == nil:
		return resultOK
	case errors.Is(err, errLimit):
		return resultLimit
	case errors.Is(err, errUnlinked):
		return resultUnlinked
	}
	return resultFailed
}

type instruments struct {
	connections, links metric.Int64Counter
	traffic            map[gateway.Target]*traffic
}

// traffic counts bytes.
type traffic struct{ toNode, fromNode atomic.Int64 }

func newInstruments(s *Server) (*instruments, error) {
	meter := otel.Meter("vkubelet")
	m := &instruments{traffic: map[gateway.Target]*traffic{gateway.KubeletAPI: {}, gateway.PodPort: {}, gateway.ServicePort: {}}}
	var errs []error
	counter := func(name, description string) metric.Int64Counter {
		made, err := meter.Int64Counter("vkubelet.gateway."+name, metric.WithDescription(description))
		errs = append(errs, err)
		return made
	}
	type report = func(value int, labels ...attribute.KeyValue)
	gauge := func(name, description string, read func(report)) {
		_, err := meter.Int64ObservableGauge("vkubelet.gateway."+name, metric.WithDescription(description),
			metric.WithInt64Callback(func(_ context.Context, observer metric.Int64Observer) error {
				read(func(value int, labels ...attribute.KeyValue) {
					observer.Observe(int64(value), metric.WithAttributes(labels...))
				})
				return nil
			}))
		errs = append(errs, err)
	}
	// A standby does not know these, and its zeros would mislead.
	leaderGauge := func(name, description string, read func(report)) {
		gauge(name, description, func(observe report) {
			if s.serving.Load() {
				read(observe)
			}
		})
	}

	m.connections = counter("connections.total", "Connections that the gateway was asked to carry, by how they began.")
	m.links = counter("links", "Connections to the link port other than probes, by how they began.")
	gauge("leader", "1 on the gateway that serves, and 0 on a standby.", func(observe report) {
		if s.serving.Load() {
			observe(1)
		} else {
			observe(0)
		}
	})
	leaderGauge("nodes", "Nodes that use the gateway, by whether their link is up.", func(observe report) {
		count := map[bool]int{true: 0, false: 0}
		for _, name := range s.members() {
			count[s.links.get(name).isUp()]++
		}
		for linked, nodes := range count {
			observe(nodes, attribute.Bool("linked", linked))
		}
	})
	gauge("connections", "Connections that are open.", func(observe report) {
		for target := range m.traffic {
			observe(s.limiter.count(target), targetLabel(target))
		}
	})
	gauge("connection_limit", "The most connections that may be open.", func(observe report) { observe(s.opts.MaxConnections) })
	leaderGauge("free_ports", "Ports that are neither in use nor in quarantine.", func(observe report) {
		observe(s.kubelets.opts.Pool.Free(), targetLabel(gateway.KubeletAPI))
		observe(s.podPorts.Free(), targetLabel(gateway.PodPort))
	})
	leaderGauge("endpoints", "Endpoints that the gateway keeps for offloaded pods.", func(observe report) { observe(s.services.Endpoints()) })
	_, err := meter.Int64ObservableCounter("vkubelet.gateway.traffic", metric.WithUnit("By"), metric.WithDescription("Data that the gateway has carried."),
		metric.WithInt64Callback(func(_ context.Context, observer metric.Int64Observer) error {
			for target, bytes := range m.traffic {
				observer.Observe(bytes.toNode.Load(), metric.WithAttributes(targetLabel(target), attribute.String("direction", "to_node")))
				observer.Observe(bytes.fromNode.Load(), metric.WithAttributes(targetLabel(target), attribute.String("direction", "from_node")))
			}
			return nil
		}))
	if err := errors.Join(append(errs, err)...); err != nil {
		return nil, err
	}

	// A rate misses the first count of a series that did not exist before it.
	for target := range m.traffic {
		for _, r := range []result{resultOK, resultLimit, resultUnlinked, resultFailed} {
			m.connections.Add(context.Background(), 0, metric.WithAttributes(targetLabel(target), r.label()))
		}
	}
	for _, r := range []result{resultOK, resultRefused, resultFailed} {
		m.links.Add(context.Background(), 0, metric.WithAttributes(r.label()))
	}
	return m, nil
}

func targetLabel(target gateway.Target) attribute.KeyValue {
	return attribute.String("target", string(target))
}

func (r result) label() attribute.KeyValue { return attribute.String("result", string(r)) }

func (m *instruments) countConnection(ctx context.Context, target gateway.Target, r result) {
	m.connections.Add(ctx, 1, metric.WithAttributes(targetLabel(target), r.label()))
}

func (m *instruments) countLink(ctx context.Context, r result) {
	m.links.Add(ctx, 1, metric.WithAttributes(r.label()))
}

func (m *instruments) measure(target gateway.Target, stream *tunnel.Stream) measuredStream {
	return measuredStream{stream, m.traffic[target]}
}

type measuredStream struct {
	*tunnel.Stream
	traffic *traffic
}

func (s measuredStream) Read(p []byte) (int, error) {
	n, err := s.Stream.Read(p)
	s.traffic.fromNode.Add(int64(n))
	return n, err
}

func (s measuredStream) Write(p []byte) (int, error) {
	n, err := s.Stream.Write(p)
	s.traffic.toNode.Add(int64(n))
	return n, err
}
