package probe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/provider"
)

func TestVerdictsAndTheirTimes(t *testing.T) {
	failed := &provider.ExitError{Code: 1}
	upBetween := func(from, to time.Duration) func(time.Duration) error {
		return func(age time.Duration) error {
			if age < from || age >= to {
				return failed
			}
			return nil
		}
	}
	for name, c := range map[string]struct {
		kind   Kind
		spec   v1.Probe
		answer func(age time.Duration) error
		want   []string
	}{
		"readiness is found long before the first period, and lost at the threshold": {
			Readiness, v1.Probe{FailureThreshold: 2}, upBetween(300*time.Millisecond, 15*time.Second),
			[]string{"350ms true", "30.35s false"},
		},
		"readiness waits out the initial delay and the success threshold": {
			Readiness, v1.Probe{InitialDelaySeconds: 5, SuccessThreshold: 2}, upBetween(0, time.Hour), []string{"15s true"},
		},
		"early tries do not use up a startup probe's failures": {
			Startup, v1.Probe{FailureThreshold: 3}, upBetween(time.Hour, time.Hour), []string{"30s false"},
		},
		"a startup probe ends with its success": {
			Startup, v1.Probe{FailureThreshold: 1}, upBetween(0, time.Second), []string{"0s true"},
		},
		"liveness spares a server its first period": {
			Liveness, v1.Probe{FailureThreshold: 1}, upBetween(time.Second, 25*time.Second), []string{"30s false"},
		},
		"a probe that cannot be made kills nothing": {
			Liveness, v1.Probe{FailureThreshold: 1}, func(time.Duration) error { return errors.New("no such program") }, nil,
		},
		"nor does a runtime that never begins the command": {
			Liveness, v1.Probe{FailureThreshold: 1}, func(time.Duration) error {
				time.Sleep(2 * time.Second)
				return provider.ErrExecNotBegun
			}, nil,
		},
		"a command that times out does": {
			Liveness, v1.Probe{FailureThreshold: 1}, func(time.Duration) error {
				time.Sleep(2 * time.Second)
				return context.DeadlineExceeded
			}, []string{"12s false"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				began := time.Now()
				c.spec.PeriodSeconds, c.spec.Exec = 10, &v1.ExecAction{}
				verdicts := make(chan string, 10)
				Watch{
					Kind: c.kind, StartedAt: began, Passing: c.kind == Liveness,
					Target: Target{
						Container: &v1.Container{StartupProbe: &c.spec, ReadinessProbe: &c.spec, LivenessProbe: &c.spec},
						Exec:      func(context.Context, []string, io.Writer) error { return c.answer(time.Since(began)) },
					},
					Report: func(r Report) {
						if r.Decided {
							verdicts <- fmt.Sprint(time.Since(began), r.Passing)
						}
					},
				}.Start(t.Context())
				// This ends between two tries: one still asleep would count as a deadlock.
				time.Sleep(117 * time.Second)
				var got []string
				for len(verdicts) > 0 {
					got = append(got, <-verdicts)
				}
				if diff := cmp.Diff(c.want, got); diff != "" {
					t.Errorf("verdicts (-want +got):\n%s", diff)
				}
			})
		})
	}
}

func portOf(listener net.Listener) int32 { return int32(listener.Addr().(*net.TCPAddr).Port) }

func TestHandlers(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("/ok", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("/picky", func(w http.ResponseWriter, r *http.Request) {
		if r.Host != "shop" || r.URL.RawQuery != "deep=1" || !strings.HasPrefix(r.UserAgent(), "kube-probe/") {
			w.WriteHeader(http.StatusBadRequest)
		}
	})
	mux.Handle("/here", http.RedirectHandler("/missing", http.StatusFound))
	mux.Handle("/away", http.RedirectHandler("http://127.0.0.2:1/", http.StatusFound))
	plain, secure := httptest.NewServer(mux), httptest.NewTLSServer(mux)
	defer plain.Close()
	defer secure.Close()

	rpcListener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	rpc, checks := grpc.NewServer(), health.NewServer()
	checks.SetServingStatus("down", grpc_health_v1.HealthCheckResponse_NOT_SERVING)
	grpc_health_v1.RegisterHealthServer(rpc, checks)
	go func() { _ = rpc.Serve(rpcListener) }()
	defer rpc.Stop()

	target := Target{
		IP: "127.0.0.1",
		Container: &v1.Container{
			Name:  "main",
			Ports: []v1.ContainerPort{{Name: "web", ContainerPort: portOf(plain.Listener)}},
			Env:   []v1.EnvVar{{Name: "WORD", Value: "sorry"}},
		},
		Exec: func(_ context.Context, command []string, output io.Writer) error {
			_, _ = io.WriteString(output, command[0])
			return &provider.ExitError{Code: 1}
		},
	}
	web := intstr.FromString("web")
	get := func(path string) v1.ProbeHandler {
		return v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: path, Port: web}}
	}
	for name, c := range map[string]struct {
		handler v1.ProbeHandler
		want    string
	}{
		"HTTP":                            {get("ok"), ""},
		"HTTP error":                      {get("/missing"), "HTTP probe failed with statuscode: 404"},
		"redirect on the host":            {get("/here"), "HTTP probe failed with statuscode: 404"},
		"redirect away is not followed":   {get("/away"), "Probe terminated redirects, Response body: <a href=\"http://127.0.0.2:1/\">Found</a>.\n\n"},
		"the path cannot choose the host": {get("http://127.0.0.2:1/ok"), ""},
		"headers and query": {v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{
			Path: "/picky?deep=1", Port: web, HTTPHeaders: []v1.HTTPHeader{{Name: "host", Value: "shop"}},
		}}, ""},
		"HTTPS": {v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{
			Path: "/ok", Port: intstr.FromInt32(portOf(secure.Listener)), Scheme: v1.URISchemeHTTPS,
		}}, ""},
		"TCP":          {v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: web}}, ""},
		"unknown port": {v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromString("db")}}, `container main has no port named "db"`},
		"gRPC":         {v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: portOf(rpcListener)}}, ""},
		"gRPC not serving": {
			v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: portOf(rpcListener), Service: new("down")}},
			`service unhealthy (responded with "NOT_SERVING")`,
		},
		"exec": {v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"$(WORD)"}}}, "sorry"},
	} {
		var got string
		if err := target.probe(t.Context(), &v1.Probe{ProbeHandler: c.handler, TimeoutSeconds: 60}); err != nil {
			got = err.Error()
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}

	hook := &v1.LifecycleHandler{HTTPGet: &v1.HTTPGetAction{Path: "/missing", Port: web, Scheme: v1.URISchemeHTTPS}}
	if err := target.RunHook(t.Context(), hook); err != nil {
		t.Errorf("a hook must take any answer, even of a plain server that was named as HTTPS: %v", err)
	}
}

func TestRedirectElsewherePassesWithAWarning(t *testing.T) {
	server := httptest.NewServer(http.RedirectHandler("http://127.0.0.2:1/", http.StatusFound))
	defer server.Close()
	handler := v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromInt32(portOf(server.Listener))}}
	reports := make(chan Report, 1)
	Watch{
		Kind: Startup, StartedAt: time.Now(), Report: func(r Report) { reports <- r },
		Target: Target{IP: "127.0.0.1", Container: &v1.Container{StartupProbe: &v1.Probe{ProbeHandler: handler, TimeoutSeconds: 60}}},
	}.Start(t.Context())
	if r := <-reports; !r.Passing || r.Problem != "" || !strings.HasPrefix(r.Warning, "Probe terminated redirects") {
		t.Errorf("got %+v", r)
	}
}

func TestOurLackOfDescriptorsIsNotTheProbesFailure(t *testing.T) {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit) }()
	target, port := Target{IP: "127.0.0.1", Container: &v1.Container{}}, intstr.FromInt32(1)
	for _, handler := range []v1.ProbeHandler{
		{HTTPGet: &v1.HTTPGetAction{Port: port}}, {TCPSocket: &v1.TCPSocketAction{Port: port}}, {GRPC: &v1.GRPCAction{Port: 1}},
	} {
		err := target.probe(t.Context(), &v1.Probe{ProbeHandler: handler, TimeoutSeconds: 60})
		if _, unknown := errors.AsType[*unknownError](err); !unknown {
			t.Errorf("%v counts against the container", err)
		}
	}
}

func TestAHookOfAPodWithNoAddressGoesNowhere(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	hook := &v1.LifecycleHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromInt32(portOf(server.Listener))}}
	if err := (Target{Container: &v1.Container{}}).RunHook(t.Context(), hook); err == nil {
		t.Error("the hook reached a server of the node")
	}
}
