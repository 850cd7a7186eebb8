package slurm

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

func TestInputsKeepTheirLastGoodValues(t *testing.T) {
	pod := podWithSpec(t, `volumes: [{name: a, secret: {}}, {name: b, secret: {}}, {name: unmounted, secret: {}}],
		containers: [{name: main, volumeMounts: [{name: a}, {name: b}]}]`)
	var in providertest.Inputs
	var last *spool.Manifest
	// step describes the result, and makes it the last Manifest's.
	step := func(what, want string) {
		t.Helper()
		r := resolveInputs(t.Context(), pod, &in, last)
		if last != nil && r.PodIPToken != last.PodIPToken || r.PodIPToken == "" {
			t.Errorf("%s: the token for the pod's address is now %q", what, r.PodIPToken)
		}
		last = &spool.Manifest{Containers: r.Containers, Volumes: r.Volumes, PodIPToken: r.PodIPToken}
		var sizes []int
		for _, name := range []string{"a", "b", "unmounted"} {
			for _, file := range r.Volumes[name].Files {
				sizes = append(sizes, len(file.Data))
			}
		}
		got := fmt.Sprintf("files %v, env %t, problems %d, blocked %t", sizes, r.Containers["main"].Env != nil, len(r.Problems), r.Blocked != nil)
		if got != want {
			t.Errorf("%s: got %s, want %s: %+v", what, got, want, r.Problems)
		}
	}
	set := func(volume string, size int) {
		in.SetFiles(volume, provider.File{Path: "key", Data: make([]byte, size)})
	}
	unread := fmt.Errorf("%w secret s: timeout", provider.ErrUnread)

	set("a", 1)
	set("b", 2)
	set("unmounted", 3)
	in.SetFilesError(unread)
	step("never read", "files [], env true, problems 2, blocked true")
	step("still never read", "files [], env true, problems 2, blocked true")
	in.SetFilesError(nil)
	step("read", "files [1 2], env true, problems 0, blocked false")
	in.SetFilesError(unread)
	in.SetEnvError(unread)
	step("in an outage", "files [1 2], env true, problems 3, blocked false")
	in.SetFilesError(nil)
	in.SetEnvError(errors.New(`secret "s" not found`))
	step("with a source deleted", "files [1 2], env false, problems 1, blocked true")
	in.SetEnvError(nil)

	set("b", 10_000_000)
	step("large", "files [1 10000000], env true, problems 0, blocked false")
	set("a", 10_000_000)
	step("too large", "files [1 10000000], env true, problems 1, blocked false")
	if r := resolveInputs(t.Context(), pod, &in, nil); r.Blocked == nil || !strings.Contains(r.Blocked.Waiting.Message, "16 MiB") {
		t.Errorf("a new pod that is too large: %+v", r.Blocked)
	}
}

func TestARefusedEphemeralContainerWaitsAlone(t *testing.T) {
	pod := podWithSpec(t, `hostNetwork: true, containers: [{name: main}], ephemeralContainers: [
		{name: privileged, securityContext: {privileged: true}}, {name: plain}, {name: capable, securityContext: {capabilities: {add: [SYS_ADMIN]}}}]`)
	r := resolveInputs(t.Context(), pod, new(providertest.Inputs), nil)
	for name, field := range map[string]string{"privileged": "[0].securityContext.privileged", "capable": "[2].securityContext.capabilities"} {
		if c := r.Containers[name]; c.Env != nil || c.Waiting == nil || !strings.HasPrefix(c.Waiting.Message, "spec.ephemeralContainers"+field) {
			t.Errorf("%s: got %+v, want it to wait for %s", name, c, field)
		}
	}
	s, _ := completedSettings(t)
	if err := s.CheckPod(pod); err != nil || r.Blocked != nil || r.Containers["plain"].Env == nil {
		t.Errorf("the rest of the pod is held up: %v, %+v", err, r)
	}
}

func TestAManifestKeepsEveryByteOfAVariable(t *testing.T) {
	want := []provider.EnvVar{{Name: "BINARY", Value: "a\xff\xfe\n"}, {Name: "TEXT", Value: "é<\u2028"}, {Name: "EMPTY"}}
	data, err := json.Marshal(spool.Container{Env: &provider.Env{Vars: want}})
	var got spool.Container
	if err := errors.Join(err, json.Unmarshal(data, &got)); err != nil {
		t.Fatal(err)
	}
	if !slices.Equal(got.Env.Vars, want) {
		t.Errorf("got %q, want %q", got.Env.Vars, want)
	}
}
