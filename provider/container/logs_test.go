//go:build linux

package container

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func TestOnlyTheLastTwoRunsHaveLogLinks(t *testing.T) {
	r := &ociRuntime{settings: &Settings{LogDir: setting.Path(filepath.Join(t.TempDir(), "pods"))}}
	request := supervisor.Request{Container: supervisor.Container{Pod: &v1.Pod{}, Spec: &v1.Container{Name: "main"}}}
	for attempt := range 5 {
		request.Restarts, request.LogPath = int32(attempt), strconv.Itoa(attempt)
		if err := r.linkLog(request); err != nil {
			t.Fatal(err)
		}
	}
	links, _ := filepath.Glob(r.logLinks() + "/*")
	var targets []string
	for _, link := range links {
		target, _ := os.Readlink(link)
		targets = append(targets, target)
	}
	if slices.Sort(targets); !slices.Equal(targets, []string{"3", "4"}) {
		t.Errorf("there are links to %q", targets)
	}
}
