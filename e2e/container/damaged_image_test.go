package container

import (
	"os"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

func TestPodHearsOfItsDamagedImageAndGoesOn(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.Run(n.podOf(push(t, marked(t, "whole")), idle))
	n.Stop()
	records, err := filepath.Glob(n.StateDir() + "/images/images/*/record.json")
	expect.NoError(t, err)
	for _, record := range records {
		expect.NoError(t, os.Truncate(record, 1))
	}
	n.Start()
	expect.Equal(t, "the event's type", n.AwaitEvent(pod, "DamagedRecord").Type, v1.EventTypeWarning)
	expect.Equal(t, "the image's file", n.exec(pod, "cat /mark"), "whole")
}
