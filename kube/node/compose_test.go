package node

import (
	"runtime"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/vkubelet/vkubelet/provider"
)

func TestPlatformIsKeptUntilTheBackendTellsAnother(t *testing.T) {
	var node *v1.Node
	for _, step := range []struct{ os, arch, want string }{
		{"", "", "linux/" + runtime.GOARCH},
		{"windows", "s390x", "windows/s390x"},
		{"", "", "windows/s390x"},
		{"linux", "riscv64", "linux/riscv64"},
	} {
		node = description{
			Settings: Settings{Name: "burst", ServerVersion: version.MustParseSemantic("1.34.0")},
			info:     provider.NodeInfo{OS: step.os, Architecture: step.arch},
		}.compose(node, time.Now())
		labels := node.Labels[v1.LabelOSStable] + "/" + node.Labels[v1.LabelArchStable]
		status := node.Status.NodeInfo.OperatingSystem + "/" + node.Status.NodeInfo.Architecture
		if labels != step.want || status != step.want {
			t.Errorf("told %q and %q: the labels say %s and the status %s, want %s", step.os, step.arch, labels, status, step.want)
		}
	}
}
