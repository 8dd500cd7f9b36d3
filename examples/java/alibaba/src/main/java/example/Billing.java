package example;

import java.util.List;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.cloud.client.discovery.DiscoveryClient;
import org.springframework.cloud.client.loadbalancer.LoadBalanced;
import org.springframework.context.annotation.Bean;
import org.springframework.core.env.Environment;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.PathVariable;
import org.springframework.web.bind.annotation.RestController;
import org.springframework.web.client.RestTemplate;

/** An ordinary Spring Cloud Alibaba app: it registers, calls others by name and follows its configuration. */
@SpringBootApplication
public class Billing {
    public static void main(String[] arguments) {
        SpringApplication.run(Billing.class, arguments);
    }

    @Bean
    @LoadBalanced
    RestTemplate http() {
        return new RestTemplate();
    }

    @RestController
    record Routes(Environment environment, DiscoveryClient discovery, RestTemplate http) {
        @GetMapping("/greeting")
        String greeting() {
            return environment.getProperty("greeting", "none");
        }

        @GetMapping("/services")
        List<String> services() {
            return discovery.getServices();
        }

        @GetMapping("/instances/{service}")
        List<String> instances(@PathVariable String service) {
            return discovery.getInstances(service).stream().map(each -> each.getUri().toString()).sorted().toList();
        }

        @GetMapping("/call/{service}")
        String call(@PathVariable String service) {
            return http.getForObject("http://" + service + "/", String.class);
        }
    }
}
