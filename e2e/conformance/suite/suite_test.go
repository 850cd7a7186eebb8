// Package suite is Kubernetes' tests of a node and of a cluster's network, unchanged, as a binary that ginkgo can run.
package suite

import (
	"flag"
	"testing"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	_ "k8s.io/kubernetes/test/e2e/common/network"
	_ "k8s.io/kubernetes/test/e2e/common/node"
	_ "k8s.io/kubernetes/test/e2e/common/storage"
	"k8s.io/kubernetes/test/e2e/framework"
	_ "k8s.io/kubernetes/test/e2e/network"
)

func TestMain(m *testing.M) {
	for _, register := range []func(*flag.FlagSet){framework.RegisterCommonFlags, framework.RegisterClusterFlags} {
		register(flag.CommandLine)
	}
	flag.Parse()
	framework.AfterReadingAllFlags(&framework.TestContext)
	gomega.RegisterFailHandler(framework.Fail)
	m.Run()
}

func TestConformance(t *testing.T) {
	selection, reporting := framework.CreateGinkgoConfig()
	ginkgo.RunSpecs(t, "vkubelet", selection, reporting)
}
