package process_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/process"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func TestPodKeepsItsUIDWhenTheLinkIsDamaged(t *testing.T) {
	t.Parallel()
	needRoot(t)
	for name, damage := range map[string]func(link string) error{
		"missing":     func(string) error { return nil },
		"a file":      func(link string) error { return os.WriteFile(link, nil, 0o600) },
		"no number":   func(link string) error { return os.Symlink("\xff", link) },
		"another UID": func(link string) error { return os.Symlink("1799999999", link) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			only := newRange()
			agent := providertest.NewAgent(t, (&process.Settings{
				UIDs: process.UIDRange{First: only, Last: only}, Path: "/usr/bin:/bin",
				Supervisor: supervisor.Options{LogMaxSize: 1 << 20, LogMaxFiles: 2, MaxBackOff: time.Minute},
			}).Open)
			pod := agent.Start(shellPod("kept", "exec sleep 600"))
			pod.AwaitReady()
			agent.Close()
			link := filepath.Join(agent.Host.StateDir, "sandboxes", string(pod.Spec.UID), "user")
			if err := errors.Join(os.Remove(link), damage(link)); err != nil {
				t.Fatal(err)
			}

			agent.Reopen()
			if text, err := os.Readlink(link); text != fmt.Sprint(only) {
				t.Errorf("the link is %q, want %d: %v", text, only, err)
			}
			if !slices.ContainsFunc(agent.Events(), func(e provider.Event) bool { return e.Reason == "DamagedRecord" && e.Pod.UID == pod.Spec.UID }) {
				t.Errorf("no event of the damage in %v", agent.Events())
			}
			agent.Start(shellPod("other", "exec sleep 600")).Await("a wait for a UID", func(provider.Status) bool {
				return slices.ContainsFunc(agent.Events(), func(e provider.Event) bool { return strings.Contains(e.Message, "are in use") })
			})
			pod.AwaitReady()
		})
	}
}
