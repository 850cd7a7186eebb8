// Package timing records how long a node's operations take, in the kubelet's metrics.
// The buckets are the kubelet's too, so that a query can add up nodes of both kinds.
//
// Each function looks its instruments up, which costs far less than the operation.
package timing

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// RuntimeOperation is named after the CRI call that does its work under the kubelet.
type RuntimeOperation string

// StartContainer includes what the CRI does in create_container.
const (
	PullImage       RuntimeOperation = "pull_image"
	RunSandbox      RuntimeOperation = "run_podsandbox"
	StopSandbox     RuntimeOperation = "stop_podsandbox"
	StartContainer  RuntimeOperation = "start_container"
	UpdateContainer RuntimeOperation = "update_container"
	StopContainer   RuntimeOperation = "stop_container"
	RemoveContainer RuntimeOperation = "remove_container"
)

// Record counts an operation that has just ended, and returns its error. One that was called off has not failed.
func (op RuntimeOperation) Record(ctx context.Context, began time.Time, err error) error {
	label := metric.WithAttributes(attribute.String("operation_type", string(op)))
	observe(ctx, "kubelet_runtime_operations_duration_seconds", "Time that the runtime's operations took.", began, label, prometheus.ExponentialBuckets(0.005, 2.5, 14))
	count(ctx, "kubelet_runtime_operations_total", "Operations of the runtime.", 1, label)
	var failures int64
	if err != nil && !errors.Is(ctx.Err(), context.Canceled) {
		failures = 1
	}
	// A rate misses the first error of a series that did not exist before it.
	count(ctx, "kubelet_runtime_operations_errors_total", "Operations of the runtime that failed.", failures, label)
	return err
}

// RecordUserNamespace counts a step in the start of a pod, if it has hostUsers: false: its
// sandbox, or the first run of a container. It returns the step's error.
func RecordUserNamespace(ctx context.Context, pod *v1.Pod, step RuntimeOperation, err error) error {
	if ptr.Deref(pod.Spec.HostUsers, true) {
		return err
	}
	var starts, failures int64
	if step == RunSandbox {
		starts = 1
	}
	if err != nil && !errors.Is(ctx.Err(), context.Canceled) {
		failures = 1
	}
	count(ctx, "kubelet_started_user_namespaced_pods_total", "Starts of pods with user namespaces.", starts, metric.WithAttributes())
	count(ctx, "kubelet_started_user_namespaced_pods_errors_total", "Errors in the starts of pods with user namespaces.", failures, metric.WithAttributes())
	return err
}

// CgroupOperation is a change to a pod's cgroup.
type CgroupOperation string

// CreateCgroup also stands for bringing one that exists up to date.
const (
	CreateCgroup  CgroupOperation = "create"
	UpdateCgroup  CgroupOperation = "update"
	DestroyCgroup CgroupOperation = "destroy"
)

// Record counts an operation that has just ended.
func (op CgroupOperation) Record(began time.Time) {
	observe(context.Background(), "kubelet_cgroup_manager_duration_seconds", "Time that changes to pods' cgroups took.", began,
		metric.WithAttributes(attribute.String("operation_type", string(op))), prometheus.DefBuckets)
}

// RecordMount counts the set-up or refresh of a volume that has just ended.
func RecordMount(ctx context.Context, plugin string, began time.Time, err error) {
	status := "success"
	if err != nil {
		status = "fail-unknown"
	}
	observe(ctx, "storage_operation_duration_seconds", "Time that operations on volumes took.", began,
		metric.WithAttributes(attribute.String("migrated", "false"), attribute.String("operation_name", "volume_mount"),
			attribute.String("status", status), attribute.String("volume_plugin", plugin)),
		[]float64{0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 25, 50, 120, 300, 600})
}

func observe(ctx context.Context, name, help string, began time.Time, labels metric.RecordOption, buckets []float64) {
	histogram, err := otel.Meter("kubelet").Float64Histogram(name, metric.WithDescription(help), metric.WithExplicitBucketBoundaries(buckets...))
	if err != nil {
		otel.Handle(err)
	}
	histogram.Record(ctx, time.Since(began).Seconds(), labels)
}

func count(ctx context.Context, name, help string, increment int64, labels metric.AddOption) {
	counter, err := otel.Meter("kubelet").Int64Counter(name, metric.WithDescription(help))
	if err != nil {
		otel.Handle(err)
	}
	counter.Add(ctx, increment, labels)
}
