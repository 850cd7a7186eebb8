package upstream

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/virtual-kubelet/virtual-kubelet/log"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// measure asks the provider for the stats or metrics of the whole node.
func measure[T any](ctx context.Context, a *adapter, get func(context.Context) (T, error)) (result T, err error) {
	ctx, cancel := context.WithTimeout(log.WithLogger(ctx, logger{a.host.Log}), readTimeout)
	defer cancel()
	err = recovering(a.host.Log, func() (err error) {
		result, err = get(ctx)
		return err
	})
	return result, err
}

// Stats implements provider.StatsReader.
func (a *adapter) Stats(ctx context.Context) (*stats.Summary, error) {
	summary, err := measure(ctx, a, a.backend.provider.GetStatsSummary)
	if err != nil {
		return nil, fmt.Errorf("GetStatsSummary failed: %w", err)
	}
	if summary == nil {
		return &stats.Summary{}, nil
	}
	// The provider may keep the summary, and the caller writes to it.
	own := &stats.Summary{Node: summary.Node, Pods: make([]stats.PodStats, 0, len(summary.Pods))}
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, pod := range summary.Pods {
		name := types.NamespacedName{Namespace: pod.PodRef.Namespace, Name: pod.PodRef.Name}
		if a.isContested(name) {
			continue
		}
		if q := a.queues[name]; q != nil {
			pod.PodRef.UID = cmp.Or(pod.PodRef.UID, string(q.pods[0].uid))
		}
		own.Pods = append(own.Pods, pod)
	}
	return own, nil
}

// ResourceMetrics implements provider.ResourceMetricsReader.
func (a *adapter) ResourceMetrics(ctx context.Context) ([]byte, error) {
	families, err := measure(ctx, a, a.backend.provider.GetMetricsResource)
	if err != nil {
		return nil, fmt.Errorf("GetMetricsResource failed: %w", err)
	}
	var text bytes.Buffer
	for _, family := range families {
		series := slices.DeleteFunc(slices.Clone(family.GetMetric()), a.isOfContestedName)
		if len(series) == 0 {
			continue
		}
		kept := &dto.MetricFamily{Name: family.Name, Help: family.Help, Type: family.Type, Metric: series}
		if _, err := expfmt.MetricFamilyToText(&text, kept); err != nil {
			return nil, fmt.Errorf("encode the provider's metrics: %w", err)
		}
	}
	return text.Bytes(), nil
}

// isOfContestedName reports whether a series, which has no UID, may be an earlier pod's.
func (a *adapter) isOfContestedName(series *dto.Metric) bool {
	var name types.NamespacedName
	for _, label := range series.GetLabel() {
		switch label.GetName() {
		case "namespace":
			name.Namespace = label.GetValue()
		case "pod":
			name.Name = label.GetValue()
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.isContested(name)
}
