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

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// Pods share the host's network, so the test process can answer their probes.

// expectReadinessToFollow runs a pod whose probe passes until fail is called.
func expectReadinessToFollow(n *harness.Node, pod *v1.Pod, handler v1.ProbeHandler, fail func()) {
	n.T.Helper()
	harness.MainOf(pod).ReadinessProbe = probe(handler, 1)
	pod = n.Run(pod)
	fail()
	pod = n.Await(pod, "not be Ready", harness.NotReady)
	expect.Equal(n.T, "still running", harness.Running("main")(pod) && !harness.Restarted(pod), true)
	expect.Contains(n.T, "the event", n.AwaitEvent(pod, "Unhealthy").Message, "Readiness probe failed")
}

func TestReadinessProbes(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)

	t.Run("exec", func(t *testing.T) {
		n := n.In(t)
		n.Release("healthy")
		expectReadinessToFollow(n, n.Pod("exec", harness.Idle), fileExists(n.Scratch("healthy")), func() { expect.NoError(t, os.Remove(n.Scratch("healthy"))) })
	})
	t.Run("http", func(t *testing.T) {
		var failing atomic.Bool
		port := serveHTTP(t, func(w http.ResponseWriter, r *http.Request) {
			if failing.Load() || r.URL.RequestURI() != "/ready?deep=1" || r.Header.Get("X-Check") != "yes" {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		})
		pod := n.Pod("http", harness.Idle)
		harness.MainOf(pod).Ports = []v1.ContainerPort{{Name: "web", ContainerPort: port}}
		expectReadinessToFollow(n.In(t), pod, v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{
			Path: "/ready?deep=1", Port: intstr.FromString("web"), HTTPHeaders: []v1.HTTPHeader{{Name: "X-Check", Value: "yes"}},
		}}, func() { failing.Store(true) })
	})
	t.Run("tcp", func(t *testing.T) {
		listener := harness.Listen(t)
		handler := v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(harness.PortOf(listener))}}
		expectReadinessToFollow(n.In(t), n.Pod("tcp", harness.Idle), handler, func() { expect.NoError(t, listener.Close()) })
	})
	t.Run("grpc", func(t *testing.T) {
		listener, server, checks := harness.Listen(t), grpc.NewServer(), health.NewServer()
		grpc_health_v1.RegisterHealthServer(server, checks)
		checks.SetServingStatus("app", grpc_health_v1.HealthCheckResponse_SERVING)
		go func() { _ = server.Serve(listener) }()
		defer server.Stop()
		handler := v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: harness.PortOf(listener), Service: new("app")}}
		expectReadinessToFollow(n.In(t), n.Pod("grpc", harness.Idle), handler, func() {
			checks.SetServingStatus("app", grpc_health_v1.HealthCheckResponse_NOT_SERVING)
		})
	})
}

func TestLivenessProbeRestartsTheContainerOnceItHasStarted(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("unwell", harness.Idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.MainOf(pod).StartupProbe = probe(v1.ProbeHandler{Exec: harness.Hook(`note startup tried; test -e "$SCRATCH/up"`).Exec}, 1000)
	harness.MainOf(pod).LivenessProbe = probe(v1.ProbeHandler{Exec: harness.Hook("note liveness tried; exit 1").Exec}, 2)
	pod = n.Await(n.Create(pod), "run", harness.Running("main"))
	n.Notes("startup", 3)
	expect.Equal(t, "liveness was probed before the start", exists(n.Scratch("liveness")), false)
	expect.Equal(t, "started", harness.StatusOf(n.Get(pod), "main").Started, new(false))
	expect.Equal(t, "Ready", harness.Ready(n.Get(pod)), false)

	n.Release("up")
	pod = n.Await(pod, "restart", harness.Restarted)
	expect.Equal(t, "last ending", harness.Ending(harness.StatusOf(pod, "main").LastTerminationState), "Error 143")
	expect.Contains(t, "the event", n.AwaitEvent(pod, "Killing").Message, "failed liveness probe")
}

func TestStartupProbeThatTimesOutEndsTheContainer(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("stuck", harness.Idle)
	harness.MainOf(pod).StartupProbe = probe(v1.ProbeHandler{Exec: harness.Hook(harness.Idle).Exec}, 1)
	harness.MainOf(pod).StartupProbe.TimeoutSeconds = 1
	pod = n.Await(n.Create(pod), "finish", harness.Finished)
	expect.Equal(t, "phase", pod.Status.Phase, v1.PodFailed)
	expect.Contains(t, "the event", n.AwaitEvent(pod, "Killing").Message, "failed startup probe")
}
