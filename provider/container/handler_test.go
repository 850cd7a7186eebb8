//go:build linux

package container

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func TestRuntimeHandlersAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]string{
		"nvidia=/usr/bin/nvidia-container-runtime":          "nvidia=/usr/bin/nvidia-container-runtime",
		`a = "/bin/a" , b=runsc  --network=host, a=/bin/a,`: "a=/bin/a,b=runsc --network=host",
	} {
		var handlers RuntimeHandlers
		if err := handlers.UnmarshalText([]byte(text)); err != nil || handlers.String() != want {
			t.Errorf("%s: got %s and %v", text, handlers, err)
		}
	}
	for text, want := range map[string]string{
		"nvidia":                          "no equals sign",
		"nvidia:/bin/a":                   "no equals sign",
		"=/bin/a":                         "VKUBELET_OCI_RUNTIME",
		"/bin/a=nvidia":                   "must begin with the handler's name",
		"NVIDIA=/bin/a":                   "lower-case",
		"a=":                              "names no program",
		`a=""`:                            "names no program",
		"a=/bin/a b=/bin/b":               "need commas",
		"a=/bin/a;b=/bin/b":               "need commas",
		"a=/bin/a,a=/bin/b":               "two programs",
		"a=~/bin/a":                       "no shell",
		"a=./a":                           "whole path",
		"a=io.containerd.kata.v2":         "shim",
		"a=/opt/containerd-shim-runsc-v1": "shim",
		"a=/opt/my tools/a":               "no spaces",
		"a=runsc --network host":          "--name=value",
		"a=runc --root=/run/x":            "--root, which the agent decides",
		`a=runsc --network="host"`:        "without quotes",
	} {
		if err := new(RuntimeHandlers).UnmarshalText([]byte(text)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func script(t *testing.T, name, text string) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(program, []byte("#!/bin/sh\n"+text), 0o755))
	return program
}

func TestRuncIsAHandlerEvenWhereItIsNotInstalled(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	for configured, want := range map[string]string{"": "crun=/opt/crun,runc=/opt/crun", "runc=/own,a=/a": "a=/a,crun=/opt/crun,runc=/own"} {
		var handlers RuntimeHandlers
		must(t, handlers.UnmarshalText([]byte(configured)))
		if got := withStockHandlers(handlers, "/opt/crun").String(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	if got := withStockHandlers(nil, "/opt/runc").String(); got != "runc=/opt/runc" {
		t.Errorf("got %s, want no crun", got)
	}
}

func TestDoctorTriesEachHandler(t *testing.T) {
	runsc := script(t, "wrapper", "echo runsc version 1")
	var settings Settings
	must(t, settings.Handlers.UnmarshalText(fmt.Appendf(nil, "a=%s --network=host,b=%[1]s,c=/no/such,d=%s", runsc, script(t, "d", "echo no runc >&2; exit 1"))))
	findings := settings.inspectHandlers(t.Context())
	for i, want := range []string{"(runsc version 1)|", "one container|to use the kernel's", "/no/such cannot be run", "no runc|install it"} {
		if got := findings[i].Detail + "|" + string(findings[i].Fix); !strings.Contains(got, want) || (i == 0) != (findings[i].Fix == "") {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestAContainerGoesWithoutItsHandlersProgram(t *testing.T) {
	dir := t.TempDir()
	r := &ociRuntime{host: provider.Host{Log: slog.New(slog.DiscardHandler)}, engine: engine{root: dir + "/runtime"}}
	for _, file := range []string{"main_1/config.json", "runtime-a/main_1/state", "runtime-a/main_1_sandbox.state", "runtime-a/main_10/state"} {
		put(t, dir+"/"+file, "")
	}
	program := script(t, "a", "exit 1")
	must(t, handlerRecord{RuntimeHandler: RuntimeHandler{Name: "a", Program: program}}.save(dir+"/main_1"))
	if r.removeFromEngine(t.Context(), dir+"/main_1") == nil {
		t.Error("a failed delete passed")
	}
	must(t, os.Remove(program))
	must(t, r.removeFromEngine(t.Context(), dir+"/main_1"))
	if left, _ := os.ReadDir(dir + "/runtime-a"); len(left) != 1 || left[0].Name() != "main_10" {
		t.Errorf("the state root has %v, want only the other container", left)
	}
}

func TestRunscIsToldTheHostNameAndSharesNoProcesses(t *testing.T) {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web"}}
	adapt := func(kind runtimeKind) (specs.Spec, error) {
		b := &specBuilder{runtime: &ociRuntime{settings: &Settings{}}, request: supervisor.Request{
			Container: supervisor.Container{Pod: pod, Spec: &v1.Container{}}, Target: func() (int, error) { return 0, nil },
		}}
		err := b.adaptToHandler(engine{kind: kind})
		return b.spec, err
	}
	for kind, want := range map[runtimeKind]string{runscKind: "web", crunKind: ""} {
		if spec, err := adapt(kind); spec.Hostname != want || spec.Annotations["io.kubernetes.cri.sandbox-name"] != "web" || err != nil {
			t.Errorf("%s: got %+v and %v", kind, spec, err)
		}
	}
	pod.Spec.ShareProcessNamespace = new(true)
	if _, err := adapt(runscKind); !strings.Contains(fmt.Sprint(err), "shareProcessNamespace") {
		t.Errorf("got %v, want a refusal", err)
	}
}
