package e2e

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	metricpb "go.opentelemetry.io/proto/otlp/metrics/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	collectorKey     = "k3y-for-the-collector"
	collectorHeaders = "OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer%20" + collectorKey + ",\r"
)

func TestTelemetryShowsAPodsWholeStart(t *testing.T) {
	t.Parallel()
	for name, protocol := range map[string]string{"gRPC": "grpc", "HTTP": "http/protobuf"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newCollector(t, protocol)
			n := harness.StartNode(t, append(c.env, collectorHeaders, "VKUBELET_LOG_LEVEL=debug", "OTEL_EXPORTER_OTLP_COMPRESSION= GZIP\r",
				"OTEL_SERVICE_NAME=edge", "OTEL_RESOURCE_ATTRIBUTES=site=north%20pole, k8s.node.name=other,os.type=plan9,vkubelet.provider=x")...)
			n.SetConfigMap("settings", map[string]string{"key": "value"})
			pod := n.Pod("traced", harness.Idle)
			pod.Spec.InitContainers = []v1.Container{n.Container("init", "true")}
			harness.Mount(pod, "settings", harness.ConfigMapVolume("settings"))
			pod = n.Run(pod)
			n.AwaitLog("pod is ready")
			n.Stop()
			first := c.received()

			roots := first.roots("traced")
			expect.Equal(t, "traces of the pod", len(roots), 1)
			expect.Equal(t, "the root's attributes", attributesOf(roots[0].GetAttributes()), map[string]string{
				"k8s.namespace.name": n.Name, "k8s.pod.name": "traced", "k8s.pod.uid": string(pod.UID), "vkubelet.outcome": "ready",
			})
			checkSteps(t, first.spans, roots[0])
			checkTracedLogs(t, n, first, roots[0], pod)

			for _, signal := range []string{"traces", "metrics", "logs"} {
				resource := first.resources[signal]
				delete(resource, "service.version")
				expect.Equal(t, "the resource of "+signal, resource, map[string]string{
					"service.name": "edge", "service.instance.id": n.Name, "site": "north pole",
					"k8s.node.name": n.Name, "vkubelet.provider": "process", "os.type": runtime.GOOS,
				})
				expect.Equal(t, "the header of "+signal, first.credentials[signal], "Bearer "+collectorKey)
			}
			expect.Equal(t, "warnings of attributes", strings.Count(n.AgentLog(), "ignoring an attribute"), 3)
			if !slices.ContainsFunc(first.metrics, func(m *metricpb.Metric) bool {
				return m.GetName() == "vkubelet.pod.start.duration" && m.GetHistogram().GetDataPoints()[0].GetCount() == 1
			}) {
				t.Errorf("no start latency among the metrics: %v", first.metrics)
			}

			n.Start()
			n.Delete(pod)
			n.AwaitGone(pod)
			n.Stop()
			expect.Equal(t, "spans after adopting and deleting the pod", len(c.received().spans), len(first.spans))
		})
	}
}

func checkSteps(t *testing.T, spans []*tracepb.Span, root *tracepb.Span) {
	t.Helper()
	var steps []string
	var last *tracepb.Span
	for _, span := range spans {
		if span == root {
			continue
		}
		if !bytes.Equal(span.GetTraceId(), root.GetTraceId()) || !bytes.Equal(span.GetParentSpanId(), root.GetSpanId()) ||
			span.GetStartTimeUnixNano() < root.GetStartTimeUnixNano() || span.GetStatus().GetCode() == tracepb.Status_STATUS_CODE_ERROR {
			t.Errorf("not a sound child of the root: %v", span)
		}
		steps = append(steps, strings.TrimSpace(span.GetName()+" "+attributesOf(span.GetAttributes())["k8s.container.name"]))
		if span.GetName() == "status write" {
			last = span
		}
	}
	slices.Sort(steps)
	expect.Equal(t, "steps", slices.Compact(steps), []string{"admission", "sandbox", "start init", "start main", "status write", "volumes"})
	if attributesOf(last.GetAttributes())["k8s.pod.status.phase"] != "Running" || last.GetEndTimeUnixNano() > root.GetEndTimeUnixNano() {
		t.Errorf("the trace does not end with the write of a Running status: %v", last)
	}
}

func checkTracedLogs(t *testing.T, n *harness.Node, got received, root *tracepb.Span, pod *v1.Pod) {
	t.Helper()
	var exported []string
	for _, record := range got.logs {
		if bytes.Equal(record.GetTraceId(), root.GetTraceId()) && attributesOf(record.GetAttributes())["uid"] == string(pod.UID) {
			exported = append(exported, record.GetBody().GetStringValue())
		}
	}
	for _, message := range []string{"admitted pod", "container started", "pod is ready"} {
		if !slices.Contains(exported, message) {
			t.Errorf("%q is not among the trace's log records: %q", message, exported)
		}
		if !regexp.MustCompile(message + ".* trace_id=" + hex.EncodeToString(root.GetTraceId())).MatchString(n.AgentLog()) {
			t.Errorf("no line %q with the trace's ID on stderr", message)
		}
	}
}

func TestTelemetryObeysTheSamplerAndEachSignalsSwitch(t *testing.T) {
	t.Parallel()
	c := newCollector(t, "http/protobuf")
	n := harness.StartNode(t, append(c.env, "OTEL_TRACES_SAMPLER= TraceIDRatio\r", "OTEL_TRACES_SAMPLER_ARG=0 ", "OTEL_METRICS_EXPORTER=None")...)
	n.Run(n.Pod("unsampled", harness.Idle))
	n.AwaitLog("pod is ready")
	n.Stop()
	got := c.received()
	if len(got.spans) > 0 || len(got.metrics) > 0 || !strings.Contains(got.text(), "pod is ready") || strings.Contains(n.AgentLog(), "trace_id") {
		t.Errorf("want logs alone, with no trace ID; got %s", got.text())
	}
	n.Start()
}

func TestTelemetryRefusesAnUnsupportedSetting(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "OTEL_TRACES_EXPORTER=zipkin")
	n.RefusesToStart(2, `OTEL_TRACES_EXPORTER: "zipkin" is not supported`)
}

// The exporters' time-outs are an hour, so an agent that waited for one would fail the test.
func TestTelemetryNeverWaitsForTheCollector(t *testing.T) {
	t.Parallel()
	for _, state := range []string{"dead", "stalled", "refusing"} {
		t.Run(state, func(t *testing.T) {
			t.Parallel()
			listener := harness.Listen(t)
			var requests atomic.Int32
			// It speaks no HTTP/2, so a gRPC call reaches the handler as a request too.
			serveOn(t, listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				requests.Add(1)
				switch state {
				case "dead":
					panic(http.ErrAbortHandler)
				case "stalled":
					<-t.Context().Done()
				default:
					http.Error(w, "unknown key "+r.Header.Get("Authorization"), http.StatusUnauthorized)
				}
			}))
			env := []string{
				"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + listener.Addr().String(), "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=grpc", collectorHeaders,
				"OTEL_BSP_SCHEDULE_DELAY=20", "OTEL_BLRP_SCHEDULE_DELAY=20", "OTEL_METRIC_EXPORT_INTERVAL=100", "OTEL_BSP_MAX_QUEUE_SIZE=2", "OTEL_BLRP_MAX_QUEUE_SIZE=2",
			}
			for _, timeout := range []string{"EXPORTER_OTLP", "BSP_EXPORT", "BLRP_EXPORT", "METRIC_EXPORT"} {
				env = append(env, "OTEL_"+timeout+"_TIMEOUT=3600000")
			}
			n := harness.StartNode(t, env...)
			for i := range 3 {
				n.Output(n.Pod(fmt.Sprint("job-", i), "true"))
			}
			expect.Eventually(t, "an export of each signal", func(context.Context) error {
				if requests.Load() < 3 {
					return fmt.Errorf("%d requests", requests.Load())
				}
				return nil
			})
			n.Stop()

			log := n.AgentLog()
			expect.Equal(t, "warnings", strings.Count(log, "cannot export telemetry"), map[string]int{"dead": 1, "stalled": 0, "refusing": 1}[state])
			if strings.Contains(log, collectorKey) || state == "refusing" && !strings.Contains(log, "unknown key [hidden]") {
				t.Errorf("the header is not hidden:\n%s", log)
			}
			n.Start()
		})
	}
}

func TestTelemetryServesPrometheus(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_METRICS_ADDR=127.0.0.1:0")
	await := func(patterns ...string) (page string) {
		t.Helper()
		expect.Eventually(t, "/metrics", func(context.Context) error {
			_, page = askHealth(n, "/metrics")
			for _, pattern := range patterns {
				if !regexp.MustCompile("(?m)^" + pattern + "$").MatchString(page) {
					return fmt.Errorf("no %s in:\n%s", pattern, page)
				}
			}
			return nil
		})
		return page
	}
	await(`vkubelet_pods{phase="Running"} 0`, `vkubelet_provider_errors_total{operation="sync"} 0`, `vkubelet_api_errors_total{code="<error>"} 0`,
		`vkubelet_unhandled_errors_total \d+`, `vkubelet_queue_depth{queue="pods"} 0`, `vkubelet_queue_depth{queue="status"} 0`,
		`vkubelet_build_info{provider="process",version=".+"} 1`, `vkubelet_heartbeat_age_seconds .+`, `vkubelet_node_ready 1`,
		`go_goroutines \d+`, `process_cpu_seconds_total .+`)

	n.Output(n.Pod("counted-job", "true"))
	pod := n.Run(n.Pod("counted-server", harness.Idle))
	page := await(`vkubelet_pods{phase="Running"} 1`, `vkubelet_pods{phase="Succeeded"} 1`, `vkubelet_pod_start_duration_seconds_count [12]`)
	if strings.Contains(page, "counted-") || strings.Contains(page, string(pod.UID)) {
		t.Errorf("a pod is named:\n%s", page)
	}

	n.Proxy.Cut()
	defer n.Proxy.Restore()
	await(`vkubelet_api_errors_total{code="<error>"} [1-9]\d*`)
}

func TestTelemetryHoldsNoSecret(t *testing.T) {
	t.Parallel()
	const secret = "s3cret-of-the-pod"
	c := newCollector(t, "grpc")
	n := harness.StartNode(t, append(c.env, collectorHeaders, "VKUBELET_LOG_LEVEL=trace")...)
	n.SetSecret("vault", map[string]string{"key": secret, "binary": secret + "\x00"})
	holder := func(name, key, script string) *v1.Pod {
		pod := n.Pod(name, script)
		harness.Mount(pod, "vault", harness.SecretVolume("vault"))
		harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, secretVar("KEY", "vault", key))
		return pod
	}
	const tell = `echo "$KEY"; cat var/run/secrets/kubernetes.io/serviceaccount/token`
	value, token, _ := strings.Cut(n.Output(holder("reader", "key", tell)), "\n")
	expect.Equal(t, "what the pod read", []bool{value == secret, strings.HasPrefix(token, "eyJ")}, []bool{true, true})

	failing := map[string]func(*v1.Pod){
		"crash":       func(pod *v1.Pod) { harness.MainOf(pod).Command = harness.Shell(tell + "; exit 1") },
		"bad-command": func(pod *v1.Pod) { harness.MainOf(pod).Command = []string{"/absent", "--key=$(KEY)"} },
		"bad-hook": func(pod *v1.Pod) {
			harness.MainOf(pod).Lifecycle = &v1.Lifecycle{PostStart: harness.Hook(tell + "; exit 1")}
		},
	}
	for name, change := range failing {
		pod := holder(name, "key", harness.Idle)
		change(pod)
		n.Await(n.Create(pod), "fail", harness.Finished)
	}
	n.AwaitEvent(n.Create(holder("bad-value", "binary", harness.Idle)), "Failed")
	n.AwaitEvent(n.Create(holder("bad-key", "absent", harness.Idle)), "Failed")
	unmountable := holder("bad-volume", "key", harness.Idle)
	unmountable.Spec.Volumes[0].Secret.Items = []v1.KeyToPath{{Key: "key", Path: "a"}, {Key: "absent", Path: "b"}}
	n.AwaitEvent(n.Create(unmountable), "FailedMount")
	awaitTrue(t, "the span of a failed step", func() bool {
		return slices.ContainsFunc(c.received().spans, func(span *tracepb.Span) bool {
			return span.GetName() == "volumes" && strings.Contains(span.GetStatus().GetMessage(), "absent")
		})
	})
	n.Stop()

	got := c.received()
	for pod, outcome := range map[string]string{"bad-command": "failed", "bad-volume": "agent stopped"} {
		roots := got.roots(pod)
		expect.Equal(t, "traces of "+pod, len(roots), 1)
		expect.Equal(t, "outcome of "+pod, attributesOf(roots[0].GetAttributes())["vkubelet.outcome"], outcome)
	}
	events, err := n.Admin.CoreV1().Events(n.Name).List(t.Context(), metav1.ListOptions{})
	expect.NoError(t, err)
	pods, err := n.Pods.List(t.Context(), metav1.ListOptions{})
	expect.NoError(t, err)
	var versions []*v1.Pod
	for _, pod := range pods.Items {
		versions = append(versions, n.PodHistory.Of(pod.UID)...)
	}
	statuses, err := json.Marshal(versions)
	expect.NoError(t, err)
	// Every token begins with the same header.
	anyToken, _, _ := strings.Cut(token, ".")
	for where, text := range map[string]string{"the log": n.AgentLog(), "OTLP": got.text(), "events": events.String(), "statuses": string(statuses)} {
		if !strings.Contains(text, "bad-volume") {
			t.Errorf("%s say nothing of the pods", where)
		}
		for _, hidden := range []string{secret, base64.RawStdEncoding.EncodeToString([]byte(secret[:15])), anyToken, collectorKey} {
			if at := strings.Index(text, hidden); at >= 0 {
				t.Errorf("%q is in %s: %s", hidden, where, text[max(0, at-300):at+len(hidden)])
			}
		}
	}
	if strings.Contains(n.AgentLog(), `level=ERROR msg="Unexpected error when reading response body"`) {
		t.Error("a cancelled watch was logged as an error")
	}
	n.Start()
}
