package plugin

import (
	"context"
	"errors"
	"slices"
	"strings"
)

// Slurm lists a job for some minutes after its end. From then on its plugin reads the files that the job's
// script has left. If there are none, as after a cancellation in the queue, it fails the whole request.

// askAll asks about every job, but for those that Slurm turns out to have purged.
func (r round) askAll(ctx context.Context) error {
	for jobs := slices.Clone(r.jobs); len(jobs) > 0; {
		_, err := r.ask(ctx, jobs)
		i := slices.IndexFunc(jobs, func(j *job) bool { return tellsOfPurge(err, j) })
		if i < 0 {
			return err
		}
		r.note(jobs[i], purged)
		jobs = r.likelyPurgedFirst(slices.Delete(jobs, i, i+1))
	}
	return nil
}

func tellsOfPurge(err error, j *job) bool {
	answer, ok := errors.AsType[*answerError](err)
	return ok && strings.Contains(answer.text, string(j.uid)+"/run-") && strings.Contains(answer.text, ".status: no such file")
}

// likelyPurgedFirst spares Slurm, which the plugin asks about one job after another until it fails.
func (r round) likelyPurgedFirst(jobs []*job) []*job {
	r.mu.Lock()
	defer r.mu.Unlock()
	var likely, others []*job
	for _, j := range jobs {
		if j.obstructedBy(reasonNotStarted) || !j.purgedSince.IsZero() {
			likely = append(likely, j)
		} else {
			others = append(others, j)
		}
	}
	return append(likely, others...)
}

// purgedReport ends each container with no exit code, which the job's log may yet supply.
func purgedReport(j *job) (report podReport) {
	exit := &exitReport{Message: "Slurm no longer lists the job, which left no exit code: it was cancelled, or its node failed"}
	for _, c := range j.Containers.Main {
		report.Containers = append(report.Containers, containerReport{Name: c.Name, State: stateReport{Terminated: exit}})
	}
	return report
}
