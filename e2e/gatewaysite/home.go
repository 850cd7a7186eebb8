package gatewaysite

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

// StartHome returns once HomeNode takes pods, and the machine reaches ClusterIPs.
// No other Node may register before that, since it would get HomeNode's pod range.
func (s *Site) StartHome(ctx context.Context) error {
	return s.home.do(ctx, clusterHost{
		site: s, cluster: s.Home, name: HomeNode, ip: machine.IP, dir: filepath.Join(s.Dir, "home"), stock: s.Stock,
	}.start)
}

// StartGateway is StartHome and then ApplyGateway, once for all callers.
func (s *Site) StartGateway(ctx context.Context) error {
	return s.gateway.do(ctx, func(ctx context.Context) error {
		if err := s.PushVkubelet(ctx); err != nil {
			return err
		}
		if err := s.StartHome(ctx); err != nil {
			return err
		}
		return s.ApplyGateway(ctx)
	})
}

// GatewayManifest is the path of gateway.yaml.
func (s *Site) GatewayManifest() string { return s.manifest("gateway.yaml") }

// ApplyGateway applies the manifest with only its image replaced, and waits until the gateway serves.
func (s *Site) ApplyGateway(ctx context.Context) error {
	manifest, err := os.ReadFile(s.GatewayManifest())
	if err != nil {
		return err
	}
	if err := s.apply(ctx, s.Home, regexp.MustCompile(`(?m)^([ -]+image:) .*`).ReplaceAllString(string(manifest), "$1 "+Vkubelet)); err != nil {
		return err
	}
	if err := expect.Retry(ctx, func(ctx context.Context) error {
		_, _, err := s.Gateway(ctx)
		return err
	}); err != nil {
		return fmt.Errorf("waiting for the gateway: %w\n%s", err, s.GatewayLogs())
	}
	return nil
}

// Gateway returns the record and the pod of the gateway that serves, and an error if that pod is not Ready.
func (s *Site) Gateway(ctx context.Context) (gateway.Record, *v1.Pod, error) {
	core := s.Home.Client.CoreV1()
	service, err := core.Services(gateway.DefaultNamespace).Get(ctx, gateway.Name, metav1.GetOptions{})
	if err != nil {
		return gateway.Record{}, nil, err
	}
	record, err := gateway.RecordOf(service)
	if err != nil {
		return record, nil, err
	}
	pod, err := core.Pods(gateway.DefaultNamespace).Get(ctx, record.Pod, metav1.GetOptions{})
	if err == nil && !harness.Ready(pod) {
		err = fmt.Errorf("the pod %s is not Ready", pod.Name)
	}
	return record, pod, err
}

// GatewayLogs returns the end of the log of each of the gateway's runs that HomeNode still has.
func (s *Site) GatewayLogs() (text string) {
	dir := filepath.Join(s.Dir, "home", "pods")
	if s.Stock {
		dir = "/var/log/pods"
	}
	logs, _ := filepath.Glob(filepath.Join(dir, gateway.DefaultNamespace+"_*", "*", "*.log")) // The pattern is well formed.
	for _, log := range logs {
		text += fmt.Sprintf("--- %s\n%s\n", log, child.Tail(log, 30))
	}
	return text
}

// approveServingRequests plays the approver that such a cluster needs, until the program ends.
func approveServingRequests(client kubernetes.Interface) {
	certificates := client.CertificatesV1()
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(certificates.RESTClient(), "certificatesigningrequests", "",
			fields.OneTermEqualSelector("spec.signerName", certificatesv1.KubeletServingSignerName)),
		ObjectType: &certificatesv1.CertificateSigningRequest{},
		Handler: cache.ResourceEventHandlerFuncs{AddFunc: func(object any) {
			request := object.(*certificatesv1.CertificateSigningRequest).DeepCopy()
			request.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateApproved, Status: v1.ConditionTrue}}
			if _, err := certificates.CertificateSigningRequests().UpdateApproval(context.Background(), request.Name, request, metav1.UpdateOptions{}); err != nil {
				fmt.Fprintln(os.Stderr, "approving a serving certificate:", err)
			}
		}},
	})
	informer.RunWithContext(context.Background())
}
