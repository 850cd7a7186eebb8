package diagnose

import v1 "k8s.io/api/core/v1"

// Each function here returns one object of a kind that the pod names, or none.

func accountOf(pod *v1.Pod) string { return pod.Spec.ServiceAccountName }

func configMapOf(pod *v1.Pod) string {
	for _, volume := range pod.Spec.Volumes {
		if volume.ConfigMap != nil {
			return volume.ConfigMap.Name
		}
		if volume.Projected == nil {
			continue
		}
		for _, source := range volume.Projected.Sources {
			if source.ConfigMap != nil {
				return source.ConfigMap.Name
			}
		}
	}
	return ""
}

func secretOf(pod *v1.Pod) string {
	for _, volume := range pod.Spec.Volumes {
		if volume.Secret != nil {
			return volume.Secret.SecretName
		}
	}
	if secrets := pod.Spec.ImagePullSecrets; len(secrets) > 0 {
		return secrets[0].Name
	}
	return ""
}

func claimOf(pod *v1.Pod) string {
	for _, volume := range pod.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil {
			return volume.PersistentVolumeClaim.ClaimName
		}
	}
	return ""
}
