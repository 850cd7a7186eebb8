package e2e

import (
	"net/http"
	"os"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Pods share the host's network, so the test process can answer their probes.

func probe(handler v1.ProbeHandler, failures int32) *v1.Probe {
	return &v1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: failures}
}

func fileExists(path string) v1.ProbeHandler {
	return v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"test", "-e", path}}}
}

// serveHTTP returns the handler's port.
func serveHTTP(t *testing.T, handler http.HandlerFunc) int32 {
	t.Helper()
	listener, server := listen(t), &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return portOf(listener)
}

// expectReadinessToFollow runs a pod whose probe passes until fail is called.
func (n *node) expectReadinessToFollow(pod *v1.Pod, handler v1.ProbeHandler, fail func()) {
	n.t.Helper()
	mainOf(pod).ReadinessProbe = probe(handler, 1)
	pod = n.run(pod)
	fail()
	pod = n.await(pod, "not be Ready", notReady)
	equal(n.t, "still running", running("main")(pod) && !restarted(pod), true)
	contains(n.t, "the event", n.awaitEvent(pod, "Unhealthy").Message, "Readiness probe failed")
}

func TestReadinessProbes(t *testing.T) {
	t.Parallel()
	n := startNode(t)

	t.Run("exec", func(t *testing.T) {
		n := n.in(t)
		n.release("healthy")
		n.expectReadinessToFollow(n.pod("exec", idle), fileExists(n.scratch("healthy")), func() { check(t, os.Remove(n.scratch("healthy"))) })
	})
	t.Run("http", func(t *testing.T) {
		var failing atomic.Bool
		port := serveHTTP(t, func(w http.ResponseWriter, r *http.Request) {
			if failing.Load() || r.URL.RequestURI() != "/ready?deep=1" || r.Header.Get("X-Check") != "yes" {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		})
		pod := n.pod("http", idle)
		mainOf(pod).Ports = []v1.ContainerPort{{Name: "web", ContainerPort: port}}
		n.in(t).expectReadinessToFollow(pod, v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{
			Path: "/ready?deep=1", Port: intstr.FromString("web"), HTTPHeaders: []v1.HTTPHeader{{Name: "X-Check", Value: "yes"}},
		}}, func() { failing.Store(true) })
	})
	t.Run("tcp", func(t *testing.T) {
		listener := listen(t)
		handler := v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(portOf(listener))}}
		n.in(t).expectReadinessToFollow(n.pod("tcp", idle), handler, func() { check(t, listener.Close()) })
	})
	t.Run("grpc", func(t *testing.T) {
		listener, server, checks := listen(t), grpc.NewServer(), health.NewServer()
		grpc_health_v1.RegisterHealthServer(server, checks)
		checks.SetServingStatus("app", grpc_health_v1.HealthCheckResponse_SERVING)
		go func() { _ = server.Serve(listener) }()
		defer server.Stop()
		handler := v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: portOf(listener), Service: new("app")}}
		n.in(t).expectReadinessToFollow(n.pod("grpc", idle), handler, func() {
			checks.SetServingStatus("app", grpc_health_v1.HealthCheckResponse_NOT_SERVING)
		})
	})
}

func TestLivenessProbeRestartsTheContainerOnceItHasStarted(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("unwell", idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	mainOf(pod).StartupProbe = probe(v1.ProbeHandler{Exec: hook(`note startup tried; test -e "$SCRATCH/up"`).Exec}, 1000)
	mainOf(pod).LivenessProbe = probe(v1.ProbeHandler{Exec: hook("note liveness tried; exit 1").Exec}, 2)
	pod = n.await(n.create(pod), "run", running("main"))
	n.notes("startup", 3)
	equal(t, "liveness was probed before the start", exists(n.scratch("liveness")), false)
	equal(t, "started", statusOf(n.get(pod), "main").Started, new(false))
	equal(t, "Ready", ready(n.get(pod)), false)

	n.release("up")
	pod = n.await(pod, "restart", restarted)
	equal(t, "last ending", ending(statusOf(pod, "main").LastTerminationState), "Error 143")
	contains(t, "the event", n.awaitEvent(pod, "Killing").Message, "failed liveness probe")
}

func TestStartupProbeThatTimesOutEndsTheContainer(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("stuck", idle)
	mainOf(pod).StartupProbe = probe(v1.ProbeHandler{Exec: hook(idle).Exec}, 1)
	mainOf(pod).StartupProbe.TimeoutSeconds = 1
	pod = n.await(n.create(pod), "finish", finished)
	equal(t, "phase", pod.Status.Phase, v1.PodFailed)
	contains(t, "the event", n.awaitEvent(pod, "Killing").Message, "failed startup probe")
}
