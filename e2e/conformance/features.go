package main

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
)

// testHandlerEnv gives the node the handler that one test of RuntimeClasses asks for.
func (o options) testHandlerEnv() string {
	return "VKUBELET_RUNTIME_HANDLERS=test-handler=" + o.runtime
}

// announceTestHandler writes what that test looks for before it runs. An overlay keeps it off the real machine.
func announceTestHandler() error {
	return run(exec.Command("sh", "-euc", `
mkdir -p /run/etc/upper /run/etc/work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc
mkdir -p /etc/containerd
rm -f /etc/containerd/config.toml
echo '# runtimes.test-handler' >/etc/containerd/config.toml`))
}

// chooseFeatures returns the words in the names of the tests that run besides those of NodeConformance.
func (o options) chooseFeatures(ctx context.Context, cluster *controlplane.ControlPlane) ([]string, error) {
	if o.provider != containerProvider || o.focus != "" {
		return nil, nil
	}
	node, err := cluster.Client.CoreV1().Nodes().Get(ctx, nodeName, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	features := []string{"RuntimeClass", "FileKeyRef"}
	if !slices.ContainsFunc(node.Status.RuntimeHandlers, func(h v1.NodeRuntimeHandler) bool { return ptr.Deref(h.Features.UserNamespaces, false) }) {
		fmt.Println("Skipping the tests of user namespaces: this host's kernel cannot give pods any.")
		return features, nil
	}
	return append(features, "UserNamespacesSupport"), nil
}

// judgeFeatures counts the tests of the features by themselves, and takes them out of the results.
func (s *results) judgeFeatures(out io.Writer, features []string) error {
	if len(features) == 0 {
		return nil
	}
	var apart results
	s.SpecReports = slices.DeleteFunc(s.SpecReports, func(r result) bool {
		isFeature := r.LeafNodeType == "It" && !strings.Contains(fmt.Sprint(r.ContainerHierarchyTexts, r.LeafNodeText), "NodeConformance")
		if isFeature {
			apart.SpecReports = append(apart.SpecReports, r)
		}
		return isFeature
	})
	fmt.Fprintf(out, "Other tests of %s:\n", strings.Join(features, ", "))
	defer fmt.Fprintln(out, "NodeConformance:")
	return apart.judge(out, nil)
}
