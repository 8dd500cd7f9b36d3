package example;

import com.alibaba.nacos.api.NacosFactory;
import com.alibaba.nacos.api.config.ConfigService;
import com.alibaba.nacos.api.config.listener.AbstractListener;
import com.alibaba.nacos.api.naming.NamingService;
import com.alibaba.nacos.api.naming.listener.NamingEvent;
import com.alibaba.nacos.api.naming.pojo.Instance;
import java.util.List;
import java.util.Properties;

/**
 * The official client on its own. It registers, prints each change to the service "orders" and to the entry
 * "app", and runs until it is killed. Arguments: the servers, the port of a persistent instance, and a
 * password if the servers need one.
 */
public class Client {
    private static final String GROUP = "DEFAULT_GROUP";

    public static void main(String[] arguments) throws Exception {
        Properties properties = new Properties();
        properties.put("serverAddr", arguments[0]);
        if (arguments.length > 2) {
            properties.put("username", "app");
            properties.put("password", arguments[2]);
        }
        NamingService naming = NacosFactory.createNamingService(properties);
        naming.registerInstance("single", instance(9001, true));
        naming.batchRegisterInstance("batch", "shop", List.of(instance(9002, true), instance(9003, true)));
        naming.registerInstance("database", instance(Integer.parseInt(arguments[1]), false));
        naming.subscribe("orders", event -> {
            List<Instance> instances = ((NamingEvent) event).getInstances();
            System.out.println("orders=" + instances.stream().map(Instance::getPort).sorted().toList());
        });
        System.out.println("services=" + naming.getServicesOfServer(1, 10, "shop").getData());

        ConfigService config = NacosFactory.createConfigService(properties);
        System.out.println("published=" + config.publishConfig("mine", GROUP, "first"));
        System.out.println("overwritten=" + config.publishConfigCas("mine", GROUP, "second", "outdated"));
        config.addListener("app", GROUP, new AbstractListener() {
            @Override
            public void receiveConfigInfo(String content) {
                System.out.println("app=" + content);
            }
        });
        System.out.println("ready");
        Thread.currentThread().join();
    }

    private static Instance instance(int port, boolean ephemeral) {
        Instance instance = new Instance();
        instance.setIp("127.0.0.1");
        instance.setPort(port);
        instance.setWeight(2);
        instance.setEphemeral(ephemeral);
        instance.addMetadata("zone", "a");
        return instance;
    }
}
